"""Errors that only suggest their cause: the advice changes, and the blame does not."""

import pytest
from tests.analysis.test_crash_causes import dead
from tests.analysis.test_diagnose_logs import CHATTER, NCCL, banner, blame, findings, traceback

from muster_analysis.findings import ERROR, WARNING
from muster_analysis.watch.crashes import explain
from muster_proto.watch_pb2 import Exit

RAISED = [
    ("KeyError: 'LOCAL_RANK'", "launcher"),
    ("ImportError: /env/ops.so: undefined symbol: _ZN3c104impl", "rebuild"),
    ("ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData", "LD_LIBRARY_PATH"),
    ("RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling it", "embedding"),
    ("RuntimeError: NCCL error in: a.cpp:9, invalid usage, NCCL version 2.7.8", "one GPU"),
    ("RuntimeError: DataLoader worker (pid(s) 7, 8) exited unexpectedly", "/dev/shm"),
    ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault.", "dataset"),
    ("RuntimeError: File out/last.pt cannot be opened.", "disk is full"),
    ("_pickle.UnpicklingError: Weights only load failed.", "add_safe_globals"),
    ("ValueError: Attempting to unscale FP16 gradients.", "float32"),
    ("RuntimeError: \n    An attempt has been made to start a new process before", "__main__"),
]


@pytest.mark.parametrize(("message", "words"), RAISED)
def test_the_advice_is_the_same_live_in_a_traceback_and_in_a_pasted_line(message, words):
    (live,) = explain([dead(1, raised=message)], Exit(code=1), None)
    (saved,) = findings(traceback(message.replace("\n", "\n[rank1]: "), "[rank1]: ") + banner(1, 1))
    (pasted,) = findings(message)
    assert words in live.remedy and live.remedy == saved.remedy == pasted.remedy
    assert [(f.code, list(f.ranks)) for f in (live, saved)] == [("rank-crashed", [1])] * 2
    assert pasted.severity == ERROR


def test_a_known_cause_outweighs_a_usual_one():
    vague = traceback("RuntimeError: DataLoader worker (pid(s) 7) exited unexpectedly")
    assert blame("OSError: [Errno 24] Too many open files\n" + vague) == [("too-many-files", [])]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("Killed", "rank-killed"),
        ("srun: error: node1: task 3: Killed", "rank-killed"),
        ("run.sh: line 4: 812 Bus error (core dumped) python fit.py", "shm-too-small"),
        ("slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-04-12T10:00:00 ***", "rank-killed"),
        ("sbatch: error: Batch job submission failed: Invalid account", "launch-failed"),
        ("OSError: [Errno 12] Cannot allocate memory", "host-oom"),
        ("n1: Test NCCL failure common.cu:9 'unhandled system error'", "rank-crashed"),
    ],
)
def test_a_last_line_with_no_traceback_is_still_a_failure(line, code):
    assert [(f.code, f.severity) for f in findings(CHATTER + line)] == [(code, ERROR)]


def test_a_refused_option_explains_the_exit_that_follows():
    (found,) = findings("fit.py: error: unrecognized arguments: --local-rank=1\n" + banner(2, 1))
    assert "--local-rank=1" in found.summary and "LOCAL_RANK" in found.remedy


def test_the_error_inside_a_wrapper_is_the_one_quoted():
    (found,) = findings("KeyError: Caught KeyError in replica 1 on device 1.\nKeyError: 'mask'")
    assert "mask" in found.summary


@pytest.mark.parametrize(
    "line",
    [
        "UserWarning: Failed to load image Python extension: image.so: undefined symbol: _ZN3c10",
        "Killed 3 stale sessions",
    ],
)
def test_the_same_words_in_passing_raise_no_alarm(line):
    assert blame(CHATTER + line) == []


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (NCCL + "NCCL WARN NET/OFI Unable to find a protocol that worked.", "efa-failed"),
        ("IPv6 network addresses of (n1, 9) cannot be retrieved (gai error", "node-unreachable"),
    ],
)
def test_what_healthy_jobs_also_print_is_only_a_warning(line, code):
    assert [(f.code, f.severity) for f in findings(line)] == [(code, WARNING)]
