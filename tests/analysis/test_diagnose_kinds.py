"""Failures that look alike in saved output, and what people paste from other tools."""

import pytest
from tests.analysis.test_diagnose_logs import (
    CHATTER,
    NCCL,
    banner,
    blame,
    codes,
    findings,
    timeout,
    traceback,
)

from muster_analysis.findings import ERROR, NOTE, WARNING

ASSERTED = traceback("RuntimeError: CUDA error: device-side assert triggered", "[rank1]: ")


def under(function, message, prefix="[rank1]: "):
    return traceback(message, prefix).replace("step()", function)


def unique_id(rank, own, key="0", error="wait timeout after 600000ms"):
    return traceback(
        f"torch.distributed.DistBackendError: [{own}] is setting up NCCL communicator and "
        f"retrieving ncclUniqueId from [0] via c10d key-value store by key '{key}', but "
        f"store->get('{key}') got error: {error}",
        f"[rank{rank}]: ",
    )


def members(*ranks, size=4):
    return "".join(
        f"Initializing distributed: GLOBAL_RANK: {r}, MEMBER: {r + 1}/{size}\n" for r in ranks
    )


def dump(pid, *stack):
    rows = "".join(f"    {frame}\n" for frame in stack)
    return f'Process {pid}: python fit.py\n\nThread {pid} (idle): "MainThread"\n{rows}\n'


def smi(ecc="0", fan="30%", power="70W"):
    return (
        f"|   2  Tesla V100-PCIE     Off  | 00000000:3B:00.0 Off |       {ecc} |\n"
        f"| {fan}   41C    P0    {power} / 250W |      0MiB / 16160MiB |  0%  Default |\n"
    )


@pytest.mark.parametrize(
    ("assertion", "words"),
    [
        ("cur_target >= 0 && cur_target < n_classes", "label"),
        ("srcIndex < srcSelectDimSize", "embedding"),
        ("input_val >= zero && input_val <= one", "0 to 1"),
        ("index out of bounds: 0 <= tmp4 < 512", "outside its tensor"),
        ("mine != 0", "assertion failed"),
    ],
)
def test_a_kernels_assertion_is_quoted_and_translated(assertion, words):
    line = f"a.cu:9: kernel: block: [0,0,0], thread: [5,0,0] Assertion `{assertion}` failed.\n"
    (found,) = findings(line + ASSERTED)
    assert (found.code, list(found.ranks)) == ("device-assert", [1])
    assert words in found.summary and assertion in found.summary


def test_an_assertion_that_cublas_notices_blames_that_rank():
    line = "k: block: [0,0,0], thread: [5,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    noticed = traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", "[rank2]: ")
    assert blame(line + noticed) == [("device-assert", [2])]


def test_rays_own_exception_is_no_second_cause():
    killed = "2 Workers (tasks / actors) killed due to memory pressure (OOM)\n"
    assert codes(killed + traceback("ray.train.TrainingFailedError: It failed.")) == ["host-oom"]


def test_an_illegal_access_gives_way_to_the_hardware_that_caused_it():
    access = traceback("RuntimeError: CUDA error: an illegal memory access was encountered")
    assert codes(access, "NVRM: Xid (PCI:0000:3b:00): 95, Uncontained") == ["gpu-ecc"]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (unique_id(3, 3) + banner(1, 3), [("rank-stuck", [0])]),
        (unique_id(5, 1), [("rank-stuck", [])]),
        (unique_id(3, 1, key="2:3"), [("rank-stuck", [2])]),
        (unique_id(1, 1, error="Connection reset by peer"), [("peer-lost", [])]),
        (traceback("KeyError: 1", "[rank0]: ") + unique_id(1, 1), [("rank-crashed", [0])]),
    ],
    ids=["late", "subgroup", "pair", "host-died", "host-raised"],
)
def test_the_rank_that_waits_for_nccls_id_is_never_blamed(log, expected):
    assert blame(log) == expected


def test_ranks_that_an_excerpt_leaves_out_are_no_suspects():
    for log in (timeout(1), timeout(2) + timeout(6), "nranks 8\n" + timeout(0) + timeout(1)):
        assert blame(log) == [("watchdog-timeout", [])]
    assert blame(timeout(1) + timeout(2) + banner(-6, 0)) == [("watchdog-timeout", [])]


@pytest.mark.parametrize(
    ("function", "message", "code"),
    [
        ("TCPStore(host)", "RuntimeError: Connection refused", "node-unreachable"),
        ("urlopen(url)", "OSError: Connection refused", "rank-crashed"),
        ("TCPStore(host)", "RuntimeError: Socket Timeout", "node-missing"),
        ("new_group(ranks)", "RuntimeError: Socket Timeout", "rank-stuck"),
        ("torch.load(path)", "EOFError: Ran out of input", "checkpoint-corrupt"),
        ("_tensor_to_object(t)", "EOFError: Ran out of input", "collective-mismatch"),
        ("shutil.rmtree(d)", "OSError: [Errno 39] Not empty: 'checkpoint-9'", "checkpoint-race"),
        ("torch.load(path)", "FileNotFoundError: [Errno 2] No such: 'last.ckpt'", "rank-crashed"),
        ("os.makedirs(ckpt_dir)", "FileExistsError: [Errno 17] File exists", "checkpoint-race"),
        ("os.makedirs(plots)", "FileExistsError: [Errno 17] File exists", "rank-crashed"),
        ("check(value)", "ValueError: Loss is NaN at step 9", "loss-not-finite"),
        ("check(value)", "ValueError: no such loss: nanogpt", "rank-crashed"),
        ("SemLock(kind)", "OSError: [Errno 28] No space left on device", "shm-too-small"),
        ("write(data)", "OSError: [Errno 28] No space left on device", "disk-full"),
    ],
)
def test_an_exception_is_read_by_the_code_that_raised_it(function, message, code):
    assert codes(under(function, message)) == [code]


def test_a_full_disk_is_named_by_its_path():
    (found,) = findings(traceback("OSError: [Errno 28] No space left on device: '/out/a.pt'"))
    assert "/out/a.pt" in found.summary


def test_trouble_that_the_job_outlived_is_only_a_warning():
    full = "could not write a sample: No space left on device\n"
    for rest, first in ((CHATTER * 600, []), (traceback("KeyError: 1"), [("rank-crashed", ERROR)])):
        assert [(f.code, f.severity) for f in findings(full + rest)] == [
            *first,
            ("disk-full", WARNING),
        ]


def test_what_follows_a_preemption_is_no_crash():
    preempted = "error: *** STEP 7.0 ON n1 CANCELLED AT 2025-04-12T10:00:00 DUE TO PREEMPTION ***\n"
    assert blame(preempted + traceback("ValueError: closed") + banner(-9, 1)) == [("preempted", [])]
    requeued = preempted + "starting again\n" * 30 + traceback("KeyError: 'step'")
    assert codes(requeued) == ["rank-crashed", "preempted"]


def test_a_roll_call_counts_only_while_it_is_unanswered():
    assert blame(members(0, 1)) == [("node-missing", [])]
    assert blame(members(0, 1), members(0, 1)) == [("rank-misconfigured", [0, 1])]
    assert blame(members(0, 1), members(2, 3)) == []
    assert blame(members(2, 3)) == []
    assert blame(members(0, 1) + "All distributed processes registered.\n") == []
    devices = "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0,1]\n"
    assert blame(members(0, 1) + devices) == []
    assert codes(devices + members(0, 1, 0, 1)) == ["rank-misconfigured"]
    crowded = "Timed out initializing process group in store based barrier on rank: 0 "
    assert codes(crowded + "(world_size=2, worker_count=4, timeout=0:30:00)") == [
        "rank-misconfigured"
    ]


def test_a_nan_counts_only_if_it_lasts():
    (found,) = findings("step 1 loss 2.5\nstep 2 loss nan\nstep 3 loss nan\n")
    assert found.code == "loss-not-finite" and "step 2" in found.summary
    assert blame("{'loss': 2.1, 'grad_norm': nan}\n" * 4 + "{'loss': 2.0, 'grad_norm': 3.1}") == []
    assert blame("loss 2.1\nbest_loss: inf\neval_loss: nan\nloss info follows") == []


def test_a_loss_scale_counts_only_once_it_is_spent():
    overflow = "OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {}, reducing to {}\n"
    assert codes(overflow.format(65536, 32768)) == []
    assert codes(overflow.format(2, 1)) == ["steps-skipped"]


def test_an_unknown_nccl_warning_is_quoted_with_its_rank():
    joined = NCCL + "NCCL INFO comm 0x1 rank 10 nranks 16 cudaDev 2\n"
    warning = NCCL + "graph/topo.cc:9 NCCL WARN Could not find a path\n"
    (found,) = findings(joined + warning)
    assert (found.code, list(found.ranks)) == ("nccl-warning", [10])
    assert "Could not find a path" in found.summary
    assert codes("NCCL WARN Call to ibv_reg_mr failed\n" + warning) == ["ib-memlock"]


def test_an_unknown_error_is_quoted():
    (found,) = findings(CHATTER + "  what():  the frobnicator is bent\n")
    assert (found.code, found.severity) == ("unrecognised", ERROR)
    assert "frobnicator" in found.summary
    (found,) = findings(CHATTER + "Exception in thread T:\n" + traceback("OSError: closed"))
    assert (found.severity, "OSError: closed" in found.summary) == (NOTE, True)


def test_nvidia_smis_table_names_the_gpu():
    assert [(f.code, list(f.gpus)) for f in findings(smi(ecc="2"))] == [("gpu-ecc", [2])]
    assert [f.severity for f in findings(smi(fan="ERR!", power="ERR!"))] == [ERROR]
    assert [f.severity for f in findings(smi(fan="ERR!"))] == [WARNING]
    assert findings(smi()) == findings(smi(ecc="N/A")) == findings(smi(ecc="Off")) == []


def test_pcie_errors_count_only_for_a_gpu():
    line = "{} 0000:3b:00.0: PCIe Bus Error: severity=Corrected, type=Physical Layer"
    assert codes(line.format("nvidia")) == ["pcie-errors"]
    assert codes(line.format("nvme")) == []


def test_py_spy_dumps_show_whom_the_others_wait_for():
    reduce = "all_reduce (torch/distributed/distributed_c10d.py:20)", "fit (fit.py:7)"
    barrier = "barrier (torch/distributed/distributed_c10d.py:40)", "fit (fit.py:9)"
    (found,) = findings(
        dump(1, *reduce), dump(2, "save (torch/serialization.py:3)", "f (fit.py:5)")
    )
    assert found.code == "rank-stuck" and "Process 2 is in save at fit.py:5" in found.summary
    assert codes(dump(1, *reduce) + dump(2, *barrier)) == ["collective-mismatch"]
    assert codes(dump(1, *reduce) + dump(2, *reduce)) == ["collective-stalled"]
    assert codes(dump(1, *reduce) + dump(2, "_worker_loop (worker.py:1)")) == []


def test_torchfrtrace_names_the_odd_rank():
    assert blame("Not all ranks joining collective\nmissing ranks: {1, 3}") == [
        ("rank-stuck", [1, 3])
    ]
    assert blame("error msg: Culprit rank 2; Error type: COLLECTIVE_TYPE_MISMATCH") == [
        ("collective-mismatch", [2])
    ]


def test_nccl_tests_that_end_at_their_heading_hang():
    heading = "# nThread 1 nGpus 2 minBytes 8\n#  (B)  (elements)   (us)  (GB/s)\n"
    assert codes(heading) == ["collective-stalled"]
    assert findings(heading + "   8   2  float  sum  -1  9.1  0.00  0.00  0\n") == []


def test_nccl_tests_that_count_wrong_values_are_corrupt_without_their_verdict():
    table = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    table += "  4096  1024  float  sum  -1  9.1  0.45  0.45  0  9.0  0.46  0.46  {}\n"
    assert codes(table.format(12)) == ["p2p-corrupt"]
    assert codes(table.format(12) + "# Out of bounds values : 1 FAILED") == ["p2p-corrupt"]
    assert codes(table.format(0)) == codes(table.format("N/A")) == []
