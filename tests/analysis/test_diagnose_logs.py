"""Job logs and dmesg: which cause is named, and whom it blames."""

import textwrap
from pathlib import Path

import pytest

from muster_analysis.diagnose import diagnosis, passages
from muster_analysis.findings import ERROR, NOTE, WARNING, recognising

CRASH = (Path(__file__).parents[1] / "fixtures/diagnose/crash.log").read_text()
NCCL = "node1:310:377 [2] "
MESSAGES = [
    ("shm-too-small", "NCCL WARN Error: failed to extend /dev/shm/nccl-Zt01 to 4100 bytes"),
    ("shm-too-small", "NCCL WARN Call to posix_fallocate failed : No space left on device"),
    ("shm-too-small", "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-Zt01"),
    ("shm-too-small", "ERROR: Unexpected bus error encountered in worker."),
    ("shm-too-small", NCCL + "misc/shmutils.cc:103 NCCL WARN Cuda failure 'invalid argument'"),
    ("shm-too-small", NCCL + "include/shm.h:41 NCCL WARN Cuda failure 1 'invalid argument'"),
    ("nvls-failed", NCCL + "transport/nvls.cc:598 NCCL WARN Cuda failure 1 'invalid argument'"),
    ("nvls-failed", NCCL + "transport/nvls.cc:90 NCCL WARN Cuda failure 2 'out of memory'"),
    ("nvls-failed", "NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory"),
    ("cuda-error", NCCL + "enqueue.cc:1402 NCCL WARN Cuda failure 1 'invalid argument'"),
    ("cumem-host", "Error while attaching to shared memory segment /dev/shm/nccl-Zt01 (size 0)"),
    ("nccl-version", "Error while attaching to shared memory segment /dev/shm/nccl-Z (size 4096)"),
    ("nccl-version", "ImportError: libtorch_cuda.so: undefined symbol: ncclCommRegister"),
    ("nccl-version", "NCCL WARN Mismatched NCCL version detected : rank 1 version 22105"),
    (
        "nccl-version",
        "NCCL WARN cudaArch 1200 ncclMaxSharedMem 82240 exceeds device/fn maxSharedMem",
    ),
    ("fabric-manager", "cudaGetDeviceCount() failed. Error 802: system not yet initialized"),
    ("fabric-manager", "init failed with CUDA error 802"),
    ("driver-mismatch", "Failed to initialize NVML: Driver/library version mismatch"),
    ("p2p-unsupported", "NCCL WARN Cuda failure 217 'peer access is not supported between these'"),
    ("p2p-unsupported", "RuntimeError: CUDA error: peer mapping resources exhausted"),
    ("duplicate-gpu", "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000"),
    ("duplicate-gpu", "NCCL WARN Multiple Ranks are using the same GPU/Partition"),
    (
        "wrong-interface",
        "socketStartConnect: Connect to 172.17.0.1<4001> failed : No route to host",
    ),
    (
        "wrong-interface",
        "Gloo connectFullMesh failed with Connection refused, remote=[127.0.0.1]:9",
    ),
    ("wrong-interface", "RuntimeError: ifa != nullptr. Unable to find address for: ^docker"),
    ("wrong-interface", "NCCL WARN Bootstrap : no socket interface found"),
    ("address-in-use", "The server socket has failed to bind to [::]:29500 (errno: 98 - in use)"),
    ("address-in-use", "port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE"),
    ("ib-memlock", "NCCL WARN Call to ibv_reg_mr failed"),
    ("ib-retry-exceeded", "NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129"),
    ("ib-retry-exceeded", "NET/IB: Got completion from peer 10.0.0.2<5> with status=12 opcode=0"),
    ("ib-gpudirect", "NET/IB : Got completion with error 4, opcode 1, len 32, vendor err 81"),
    ("gpu-ecc", "watchdog thread terminated: CUDA error: uncorrectable ECC error encountered"),
    ("gpu-ecc", "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, An uncorrectable double bit error"),
    ("gpu-lost", "NVRM: Xid (0000:3b:00): 79, pid=1"),
    ("gpu-xid", "NVRM: Xid (PCI:0009:01:00): 146, TLW_RX_PIPE0 Fatal   XC0 i0 Link 03 (0x0)"),
    ("gpu-xid", "NVRM: Xid (PCI:0009:01:00): 151, key rotation timed out"),
    ("mnnvl-failed", "NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system"),
    ("efa-failed", "NCCL WARN NET/OFI Unable to register memory (type = 2) for device 0. RC: -14"),
    ("efa-failed", "* This error indicates that the security group on either this instance or"),
    ("gpu-lost", "NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus."),
    ("gpu-xid", "NVRM: Xid (PCI:0000:3b:00): 119, Timeout waiting for RPC from GSP"),
    ("cuda-oom", "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
    ("host-oom", "Out of memory: Killed process 77 (python) total-vm:9kB"),
    ("unused-parameters", "Expected to have finished reduction in the prior iteration before"),
    ("collective-mismatch", "what(): op.preamble.length <= op.nbytes. 64 vs 16"),
    ("collective-mismatch", "NCCL WARN NET/Socket : message truncated : receiving 8 bytes"),
    (
        "watchdog-timeout",
        "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9",
    ),
    ("device-assert", "Triton Error [CUDA]: device-side assert triggered"),
    ("device-assert", "k: block: [1,0,0], thread: [2,0,0] Assertion `idx_dim >= 0` failed."),
    ("illegal-access", "Triton Error [CUDA]: an illegal memory access was encountered"),
    ("too-few-gpus", "NCCL WARN Cuda failure 101 'invalid device ordinal'"),
    ("gpu-unsupported", "CUDA error: no kernel image is available for execution on the device"),
    ("driver-too-old", "The NVIDIA driver on your system is too old (found version 11040)."),
    ("driver-error", "Failed to initialize NVML: Unknown Error"),
    ("gpu-lost", "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error"),
    ("pcie-errors", "nvidia 0000:3b:00.0: AER: PCIe Bus Error: severity=Uncorrectable (Fatal)"),
    ("ib-unreachable", "NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out"),
    ("efa-failed", "NCCL WARN NET/OFI Request 0x7f completed with error. RC: 103. Error: 4126"),
    ("node-unreachable", "The client socket has timed out after 90s while trying to connect to"),
    ("node-missing", "Timed out after 601 seconds waiting for clients. 1/2 clients joined."),
    ("rank-misconfigured", "NCCL WARN Bootstrap Root : rank 1 of 4 ranks has already checked in"),
    ("rank-stuck", "[Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 2000 ms"),
    ("collective-mismatch", "CUDA out of memory. Tried to allocate more than 1EB memory."),
    ("disk-full", "OSError: [Errno 122] Disk quota exceeded"),
    ("checkpoint-corrupt", "Error while deserializing header: MetadataIncompleteBuffer"),
    ("too-many-files", "OSError: [Errno 24] Too many open files"),
    ("host-oom", "Task was killed due to the node running low on memory."),
    ("marked-twice", "Expected to mark a variable ready only once."),
    ("steps-skipped", "Exception: Current loss scale already at minimum - cannot decrease scale"),
    ("preempted", "error: *** JOB 7 ON node1 CANCELLED AT 2025-04-12T10:00:00 DUE TO JOB REQUEUE"),
    ("preempted", "Caught signal SIGUSR2 on node1: this job is preempted."),
    ("host-oom", "error: StepId=7.0 exceeded memory limit (9100 > 8192), being killed"),
    ("too-many-files", "unable to open shared memory object </torch_7_8> in read-write mode"),
    ("wrong-interface", "[gloo/transport/tcp/pair.cc:7] connect [127.0.1.1]:9: Connection refused"),
    ("efa-failed", "NCCL WARN NET/OFI Creating new endpoint for domain 0x7f failed: Invalid"),
    ("too-few-gpus", "Invalid number of GPUs: 8 requested but only 4 were found."),
    ("p2p-corrupt", "# Out of bounds values : 24 FAILED"),
    ("launcher-hangup", "Received 1 death signal, shutting down workers"),
    ("rank-killed", "Received 15 death signal, shutting down workers"),
    ("time-limit", "error: *** JOB 7 ON node1 CANCELLED AT 2025-04-12T10:00:00 DUE TO TIME LIMIT"),
]
PEER_CLOSED = "node2:11:12 [0] misc/socket.cc:49 NCCL WARN Connection closed by remote peer node1\n"
CHATTER = "[rank0]: epoch 1 step 20 loss 0.693 lr 0.001\n"


def findings(*texts):
    files = [diagnosis.read(f"{n}.log", [text.encode()]) for n, text in enumerate(texts)]
    return diagnosis.diagnose(files).findings


def blame(*texts):
    return [(f.code, list(f.ranks)) for f in findings(*texts) if f.severity != NOTE]


def codes(*texts):
    return [code for code, _ in blame(*texts)]


def traceback(message, prefix="", line=12):
    rows = ["Traceback (most recent call last):", f'  File "/srv/train.py", line {line}, in main']
    return "".join(f"{prefix}{row}\n" for row in [*rows, "    step()", message])


def banner(code, rank, local=None, pid=500):
    local = rank if local is None else local
    return (
        f"failed (exitcode: {code}) local_rank: {local} (pid: {pid}) of binary: python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError:")
        + f"  rank      : {rank} (local_rank: {local})\n  exitcode  : {code} (pid: {pid})\n"
    )


def closing(*pids):
    return "".join(f"Sending process {pid} closing signal SIGTERM\n" for pid in pids)


def timeout(rank, number=700, name="ALLREDUCE"):
    return (
        f"[rank{rank}]:[E412 10:00:00.1 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={number}, OpType={name}, NumelIn=1)\n"
    )


@pytest.mark.parametrize(("code", "message"), MESSAGES)
def test_each_known_message_is_the_only_cause_beside_its_consequences(code, message):
    (found,) = findings(CHATTER + PEER_CLOSED + message + "\n" + PEER_CLOSED)
    assert (found.code, found.severity) == (code, ERROR)
    assert found.remedy
    assert found.evidence[0].startswith("0.log:3: ")


@pytest.mark.parametrize(("code", "message"), MESSAGES)
def test_messages_survive_wrapping_at_any_width(code, message):
    for width in range(20, len(message), 7):
        hard = "\n".join(message[start : start + width] for start in range(0, len(message), width))
        soft = textwrap.fill(message, width, initial_indent="> ", subsequent_indent="> ")
        assert codes(hard) == codes(soft) == [code], width


@pytest.mark.parametrize(("code", "message"), MESSAGES)
def test_messages_are_found_across_two_pages_deep_inside_a_long_log(code, message, monkeypatch):
    monkeypatch.setattr(passages, "FIRST_PAGES", 1)
    monkeypatch.setattr(passages, "LAST_PAGES", 1)
    page = ("x".ljust(1023) + "\n") * (passages.PAGE // 1024)
    before = page * (passages.FIRST_PAGES + 3)
    before = before[: -len(message) // 2 - 1] + "\n"
    (found,) = findings(before + message + "\n" + page * (passages.LAST_PAGES + 3))
    assert found.code == code
    assert found.evidence[0].startswith(f"0.log:{before.count(chr(10)) + 1}: ")


@pytest.mark.parametrize(
    "line",
    [
        "2025-04-12T10:00:00.123Z \x1b[31m[rank3]: CUDA \x1b[1mout of\x1b[0m memory.\x1b[0m",
        " 10%|#   | 1/10\r 20%|##  | 2/10 [00:01<00:04][rank3]: CUDA out of memory.\r 30%|###",
        "[default3]:CUDA out of memory.",
        "[default0]:[rank2]: ready\n[default1]:CUDA out of memory.",
        "[1,3]<stderr>:CUDA out of memory.",
        " 0: [rank3]: CUDA out of\n 0: [rank3]: memory.",
        "[rank3]: " + "loss 0.1 " * 30_000 + "CUDA out of memory." + " loss 0.1" * 30_000,
    ],
    ids=["colour", "bar", "tee", "tee-on-second-node", "mpirun", "srun", "enormous"],
)
def test_the_rank_is_read_through_whatever_surrounds_a_message(line):
    (found,) = findings(line)
    assert (found.code, list(found.ranks)) == ("cuda-oom", [3])
    assert "CUDA out of memory" in found.evidence[0]
    assert len(found.evidence[0]) < 500


@pytest.mark.parametrize(
    "text",
    [
        NCCL + "NCCL WARN Failed to open libibverbs.so\n" + NCCL + "NCCL INFO No plugin found",
        NCCL + "NCCL INFO Bootstrap : Using eth0:10.0.0.1<0>",
        NCCL + "NCCL INFO socketStartConnect: connect returned Connection refused, retrying",
        "validation error 802.5, error 12.1 [message truncated]",
        "Retrying after ConnectionResetError(104, 'Connection reset by peer')",
        'if "CUDA out of memory" in str(error):',
        "Exception ignored in: <function Pool.__del__>\n" + traceback("OSError: closed"),
        "NVRM: Xid (PCI:0000:3b:00): 45, pid=1, Ch 00000010",
        "GPU0 OK\nGPU1 OK\n",
    ],
)
def test_harmless_lines_raise_no_alarm(text):
    assert blame(text) == []


def test_separate_messages_are_not_read_as_one():
    trace = NCCL + "NCCL INFO transport/nvls.cc:90 -> 1\n"
    assert codes(trace + NCCL + "init.cc:5 NCCL WARN Cuda failure 'unknown'") == ["cuda-error"]
    assert codes("Got completion with error 12\n100%|####| 10/10 steps of the epoch done") == [
        "ib-retry-exceeded"
    ]


def test_a_container_interface_is_a_warning_that_hides_no_crash():
    using = NCCL + "NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0> [1]veth9a:fe80::1<0>\n"
    assert [(f.code, f.severity) for f in findings(using + CRASH)] == [
        ("rank-crashed", ERROR),
        ("wrong-interface", WARNING),
    ]
    assert recognising.recognise(using) == {}


@pytest.mark.parametrize("xid", range(144, 150))
@pytest.mark.parametrize(("word", "severity"), [("Fatal", ERROR), ("Nonfatal", WARNING)])
def test_an_nvlink_xid_is_as_grave_as_its_message_says(xid, word, severity):
    (found,) = findings(f"NVRM: Xid (PCI:0009:01:00): {xid}, UNIT {word}  XC0 i0 Link 01 (0x2 0x0)")
    assert (found.code, found.severity) == ("gpu-xid", severity)


@pytest.mark.parametrize(
    ("change", "grave"),
    [("0x0 (None) to 0x1 (GPU Reset Required)", True), ("0x3 (Drain P2P) to 0x0 (None)", False)],
)
def test_the_drivers_call_for_a_reset_is_an_error(change, grave):
    (found,) = findings(
        f"NVRM: Xid (PCI:0009:01:00): 154, GPU recovery action changed from {change}"
    )
    assert (found.code, found.severity == ERROR) == ("gpu-xid", grave)


def test_an_xid_that_needs_no_reset_is_only_a_warning():
    (found,) = findings("NVRM: Xid (PCI:0000:3b:00): 31, pid=9, MMU Fault")
    assert (found.code, found.severity) == ("gpu-xid", WARNING)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: textwrap.indent(text, "> "),
        lambda text: "".join(
            f"2025-04-12 10:02:{n:02},001 {row}" for n, row in enumerate(text.splitlines(True))
        ),
        lambda text: textwrap.indent(text, "trainer.node1 [stderr] "),
        lambda text: "\n".join(" ".join(row.split()) for row in text.splitlines()),
        lambda text: text.replace("project/data.py", "pro\nject/data.py"),
    ],
    ids=["plain", "quoted", "timestamps", "unknown-prefix", "unindented", "wrapped"],
)
def test_the_rank_that_raised_is_blamed_though_the_banner_names_its_victim(change):
    (found,) = findings(change(CRASH))
    assert (found.code, list(found.ranks)) == ("rank-crashed", [2])
    assert [(s.rank, s.file, s.line) for s in found.sites] == [(2, "/srv/project/data.py", 31)]
    assert "KeyError: 'label'" in found.summary


def test_a_traceback_without_a_rank_takes_it_from_its_launcher():
    assert blame(traceback("KeyError: 1") + banner(1, 5, 1)) == [("rank-crashed", [5])]
    spawned = traceback("torch.multiprocessing.spawn.ProcessRaisedException:")
    spawned += "\n-- Process 1 terminated with the following error:\n" + traceback("KeyError: 1")
    assert blame(spawned) == [("rank-crashed", [1])]


def test_a_traceback_inside_the_banner_is_read():
    inside = "  traceback : " + textwrap.indent(traceback("ValueError: no", line=40), "  ").lstrip()
    (found,) = findings(banner(1, 1) + inside)
    assert [(site.rank, site.line) for site in found.sites] == [(1, 40)]


def test_a_chain_of_exceptions_is_reported_by_its_last():
    link = "[rank1]: During handling of the above exception, another exception occurred:\n"
    last = traceback("ValueError: cleanup", "[rank1]: ", line=50)
    (found,) = findings(traceback("KeyError: 1", "[rank1]: ") + link + last)
    assert found.sites[0].line == 50
    lost = traceback("RuntimeError: Connection closed by peer", "[rank1]: ")
    assert codes(lost + link + last) == ["peer-lost"]


def test_a_known_cause_in_a_traceback_is_one_finding_with_a_site():
    (found,) = findings(traceback("RuntimeError: CUDA out of memory.") + banner(1, 2))
    assert (found.code, list(found.ranks), found.sites[0].line) == ("cuda-oom", [2], 12)


def test_a_vague_nccl_error_is_a_crash_only_without_a_cause():
    vague = traceback("torch.distributed.DistBackendError: NCCL error in: x.cpp", "[rank1]: ")
    assert codes(vague) == ["rank-crashed"]
    assert codes(vague, "NCCL WARN Call to ibv_reg_mr failed") == ["ib-memlock"]


def test_another_ranks_next_line_is_no_part_of_an_exception():
    own = traceback("RuntimeError: shapes cannot be multiplied")
    assert codes(own + PEER_CLOSED) == ["rank-crashed"]
    assert codes(own + "RuntimeError: Connection closed by peer") == ["rank-crashed"]
    assert codes(traceback("RuntimeError: Connection closed\nby peer", "")) == ["peer-lost"]


def test_a_traceback_cut_at_either_end_is_still_reported():
    whole = traceback("KeyError: 1", "[rank1]: ").splitlines(True)
    for part in (whole[1:], whole[-1:], whole[:-1]):
        assert blame("".join(part)) == [("rank-crashed", [1])]
    assert blame('  File "/srv/train.py", line 3, in main\n    save()\nEpoch: 4\n') == []


def test_a_traceback_that_the_job_survived_is_not_why_it_failed():
    early = traceback("ValueError: bad sample", "[rank0]: ") + CHATTER * 600
    assert [(f.code, f.severity) for f in findings(early)] == [("rank-crashed", WARNING)]
    assert blame(early + CRASH) == [("rank-crashed", [2])]


def test_consequences_alone_point_to_another_log():
    victim = traceback("RuntimeError: Connection closed by peer", "[rank0]: ") + banner(1, 0)
    assert blame(victim) == [("peer-lost", [])]
    assert blame(victim, traceback("KeyError: 1", "[rank9]: ")) == [("rank-crashed", [9])]


def test_a_banner_alone_names_the_rank():
    assert blame(banner(1, 3)) == [("rank-crashed", [3])]


def test_a_bus_error_means_shared_memory():
    assert blame(banner(-7, 9, 1)) == [("shm-too-small", [9])]
    assert codes("failed (exitcode: -7)") == ["shm-too-small"]


def test_sigkill_is_host_memory_only_with_the_kernels_record():
    killed = "Sending process 499 closing signal SIGTERM\n" + banner(-9, 1)
    killed += "  rank : 0 (local_rank: 0)\n  exitcode : -9 (pid: 499)\n"
    assert blame(killed) == [("rank-killed", [1])]
    assert "dmesg" in findings(killed)[0].remedy
    assert blame(killed, "Out of memory: Killed process 500 (train)") == [("host-oom", [1])]
    assert blame(killed, "error: Detected 1 oom_kill event in StepId=7.0") == [("host-oom", [1])]
    unrelated = findings(killed, "Out of memory: Killed process 41 (firefox)")
    assert [(f.code, f.severity) for f in unrelated] == [
        ("rank-killed", ERROR),
        ("host-oom", WARNING),
    ]


def test_ranks_that_log_no_timeout_are_the_suspects():
    ended = closing(501, 502, 503) + banner(-6, 1)
    assert blame(timeout(1) + timeout(3) + ended) == [("watchdog-timeout", [0, 2])]
    assert blame("nranks 3\n" + timeout(0), timeout(1)) == [("watchdog-timeout", [2])]


def test_ranks_of_a_node_whose_log_is_missing_are_no_suspects():
    (found,) = findings("".join(timeout(rank) for rank in (8, 9, 11)) + "[rank10]: saving\n")
    assert list(found.ranks) == [10]
    assert "ranks 0-7" in found.evidence[-1]
    assert blame(timeout(2) + timeout(3) + banner(-6, 2, 0)) == [("watchdog-timeout", [])]


def test_timeouts_in_different_collectives_say_so():
    (found,) = findings(timeout(0) + timeout(1, name="BROADCAST"))
    assert "not all in the same" in found.summary
    assert "rank 1: collective 700 (BROADCAST)" in found.evidence


def test_only_an_early_timeout_suggests_broken_p2p():
    assert "NCCL_P2P_DISABLE" in findings(timeout(0, number=2))[0].remedy
    assert "NCCL_P2P_DISABLE" not in findings(timeout(0, number=3))[0].remedy


def test_a_timeout_gives_way_to_its_cause_and_not_to_its_aftermath():
    assert blame(traceback("KeyError: 1", "[rank1]: ") + timeout(0)) == [("rank-crashed", [1])]
    assert blame(timeout(0) + banner(-9, 1)) == [("rank-killed", [1])]
    assert codes(timeout(0), "GPU has fallen off the bus") == ["gpu-lost"]
    assert codes(timeout(0) + traceback("ValueError: nan", "[rank0]: ")) == ["watchdog-timeout"]


def test_a_repeated_message_hides_no_later_one_in_a_long_log():
    noise = ("CUDA out of memory, trying a smaller batch\n" + "x" * 4000 + "\n") * 400
    assert codes(noise + "uncorrectable ECC error\n" + noise) == ["gpu-ecc", "cuda-oom"]


def test_live_output_gives_causes_before_symptoms():
    assert list(recognising.recognise(timeout(0))) == ["watchdog-timeout"]
    output = timeout(0) + "CUDA out of\nmemory\nuncorrectable ECC error\n"
    assert list(recognising.recognise(output)) == ["gpu-ecc", "cuda-oom"]


def test_live_output_gives_each_ranks_own_traceback():
    own, victim, launcher = recognising.tracebacks(CRASH)
    assert (own.message, [frame.line for frame in own.frames]) == (
        "KeyError: 'label'",
        [88, 31, 210],
    )
    assert not recognising.is_consequence(own.message)
    assert recognising.is_consequence(victim.message)
    assert recognising.is_consequence(launcher.message)
