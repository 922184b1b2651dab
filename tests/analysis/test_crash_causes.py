"""The first cause of a failure, from observations."""

import pytest

from muster_analysis.watch.crashes import explain
from muster_proto import watch_pb2
from muster_proto.watch_pb2 import Exit, RankObservation
from muster_worker.observe.oom import OomCounter

PEER_CLOSED = (
    "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:9"
)
NCCL_ERROR = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled error"


def dead(number, code=1, at=10.0, raised=None, output=""):
    rank = RankObservation(rank=number, exit_code=code, exited_at=at, output_tail=output)
    rank.state = watch_pb2.PROCESS_STATE_EXITED
    if raised:
        rank.heartbeat.failure.message = rank.heartbeat.failure.traceback = raised
        rank.heartbeat.failure.frames.add(file="/project/train.py", line=8)
    return rank


def cause(*ranks, **end):
    found = explain(ranks, Exit(code=1, **end), None)[0]
    return found.code, list(found.ranks)


def test_a_victim_that_exits_first_is_still_the_victim():
    assert cause(dead(0, at=1, raised=PEER_CLOSED), dead(1, at=2, raised="KeyError: 1")) == (
        "rank-crashed",
        [1],
    )


def test_ranks_that_fail_alike_are_blamed_together():
    ranks = [dead(n, raised=f"FileNotFoundError: shard{n}") for n in range(3)]
    assert cause(*ranks, dead(3, at=11, raised="ValueError: other")) == ("rank-crashed", [0, 1, 2])


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("shm-too-small", "NCCL WARN posix_fallocate failed"),
        (
            "cumem-host",
            "NCCL WARN Error while attaching to shared memory segment /dev/shm/n (size 0)",
        ),
        ("nvls-failed", "NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory"),
        ("fabric-manager", "Error 802: system not yet initialized"),
        ("driver-mismatch", "nvmlInit_v2() failed: Driver/library version mismatch"),
        ("nccl-version", "NCCL WARN Mismatched NCCL version detected"),
        (
            "p2p-unsupported",
            "Cuda failure 217 'peer access is not supported between these two devices'",
        ),
        ("duplicate-gpu", "NCCL WARN Duplicate GPU detected : rank 0 and rank 1"),
        ("wrong-interface", "NCCL WARN Bootstrap : no socket interface found"),
        ("address-in-use", "failed to bind (errno: 98 - Address already in use)"),
        ("ib-memlock", "NCCL WARN Call to ibv_reg_mr failed"),
        ("ib-retry-exceeded", "NET/IB : Got completion with error 12, opcode 0"),
        ("ib-gpudirect", "NET/IB : Got completion with error 4, opcode 0"),
        ("gpu-ecc", "CUDA error: uncorrectable ECC error encountered"),
        ("gpu-lost", "GPU has fallen off the bus"),
        ("unused-parameters", "Expected to have finished reduction in the prior iteration"),
        ("collective-mismatch", "op.preamble.length <= op.nbytes. 32 vs 16"),
        ("launcher-hangup", "Received 1 death signal, shutting down workers"),
        ("watchdog-timeout", "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"),
    ],
)
def test_a_known_failure_is_recognised_in_the_exception_or_the_lines_before_it(code, line):
    assert cause(dead(0, raised=f"RuntimeError: {line}"))[0] == code
    assert cause(dead(0, raised=NCCL_ERROR, output=line))[0] == code
    assert cause(dead(0, code=-6, output=line))[0] == code


def test_trouble_that_the_script_survived_is_not_the_cause():
    survived = "CUDA out of memory. Halving the batch.\n"
    for raised in ("KeyError: 'label'", "RuntimeError: shapes cannot be multiplied"):
        assert cause(dead(0, raised=raised, output=survived))[0] == "rank-crashed"
    assert cause(dead(0, raised="torch.OutOfMemoryError: CUDA out of memory."))[0] == "cuda-oom"


def test_sigkill_is_a_host_oom_only_if_the_kernel_counted_one():
    assert cause(dead(0, code=-9)) == ("rank-killed", [0])
    assert cause(dead(0, code=-9), oom_kills=1) == ("host-oom", [0])
    loader = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed."
    assert cause(dead(0, raised=loader), oom_kills=1) == ("host-oom", [0])
    assert cause(dead(0, raised="KeyError: 1"), oom_kills=1) == ("rank-crashed", [0])


def test_only_recent_oom_kills_count(tmp_path):
    vmstat, counts = tmp_path / "vmstat", []
    counter = OomCounter(str(vmstat))
    for now, total in enumerate([4, 4, 5, *[5] * 7]):
        vmstat.write_text(f"pgfault 9\noom_kill {total}\n")
        counts.append(counter.recent_kills(now))
    assert (counts[1], counts[2], counts[-1]) == (0, 1, 0)


def test_a_bare_bus_error_points_to_shared_memory():
    assert cause(dead(0, code=-7)) == ("shm-too-small", [0])


def test_a_rank_that_muster_stopped_is_never_blamed():
    stopped = dead(0, code=-15, at=1)
    stopped.stopped_by_muster = True
    assert cause(stopped, dead(1, code=3, at=2)) == ("rank-crashed", [1])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("device-assert", "device-side assert triggered"),
        ("too-few-gpus", "invalid device ordinal"),
        ("gpu-unsupported", "no kernel image is available for execution on the device"),
        ("illegal-access", "an illegal memory access was encountered"),
    ],
)
def test_a_cuda_error_blames_the_rank_that_had_it(code, words):
    victim = dead(0, at=11, raised=PEER_CLOSED)
    raised = f"torch.AcceleratorError: CUDA error: {words}"
    assert cause(victim, dead(1, raised=raised)) == (code, [1])
    watchdog = f"what(): [PG ID 0 Rank 1] watchdog thread terminated: CUDA error: {words}"
    assert cause(victim, dead(1, code=-6, output=watchdog)) == (code, [1])


def test_a_kernels_assertion_is_found_behind_a_long_traceback():
    assertion = "block: [0,0,0], thread: [1,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
    raised = "RuntimeError: CUDA error: device-side assert triggered"
    rank = dead(1, raised=raised, output=assertion + "  frame\n" * 100 + raised)
    (found,) = explain([rank], Exit(code=1), None)
    assert "embedding" in found.summary and assertion.strip() in found.evidence


def test_the_rank_that_is_late_for_nccls_set_up_is_blamed():
    waited = (
        "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving "
        "ncclUniqueId from [0] via c10d key-value store by key '0', but store->get('0') got "
        "error: wait timeout after 600000ms"
    )
    assert cause(RankObservation(rank=0), dead(1, raised=waited)) == ("rank-stuck", [0])


def test_an_unknown_nccl_warning_is_quoted():
    warning = "NCCL WARN Could not find a path"
    (found,) = explain([dead(1, raised=NCCL_ERROR, output=warning)], Exit(code=1), None)
    assert warning in found.evidence
