"""Logs in which a rank, an error or a wait looks guilty and is not."""

import pytest
from tests.analysis.test_diagnose_kinds import members, under
from tests.analysis.test_diagnose_logs import (
    CHATTER,
    PEER_CLOSED,
    banner,
    blame,
    closing,
    codes,
    findings,
    timeout,
    traceback,
)

from muster_analysis.findings import ERROR

TRAINING = CHATTER * 12
CANCELLED = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-04-12T10:00:00 ***\n"
PORT_TAKEN = "[c10d] The server socket has failed to bind to [::]:29400 (errno: 98 - in use).\n"


def timeouts(*ranks):
    return "".join(map(timeout, ranks))


def errors(text):
    return [found.code for found in findings(text) if found.severity == ERROR]


@pytest.mark.parametrize(
    ("log", "suspects"),
    [
        (timeouts(1, 2), []),
        (timeouts(0, 1, 3, 5, 7), []),
        (timeouts(1) + banner(-6, 1), []),
        (timeouts(1, 2, 3) + closing(*range(501, 508)) + banner(-6, 1), []),
        (timeouts(1, 2) + "[rank0]: Some NCCL operations have failed or timed out.\n", []),
        (CHATTER + timeouts(1, 2), [0]),
        (timeouts(1, 2, 3) + banner(-6, 1), [0]),
        (timeouts(1) + closing(501) + banner(-6, 1), [0]),
    ],
    ids=["two", "five", "half", "of-eight", "cut", "heard", "launcher", "whole-pair"],
)
def test_a_silent_rank_is_a_suspect_only_where_its_timeout_would_show(log, suspects):
    assert blame(log) == [("watchdog-timeout", suspects)]


def test_a_rank_that_reached_a_monitored_barrier_is_not_blamed():
    victim = "RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors while"
    verdict = "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 2000 ms"
    log = traceback(verdict, "[rank0]: ") + traceback(victim, "[rank1]: ")
    assert blame(log) == [("rank-stuck", [2, 3])]


def test_a_spawned_child_whose_parent_died_is_not_the_cause():
    child = under("self = reduction.pickle.load(from_parent)", "EOFError: Ran out of input", "")
    assert blame(child + banner(-9, 0)) == [("rank-killed", [0])]


@pytest.mark.parametrize(
    "start",
    [
        PORT_TAKEN,
        "Warning: Plan failed with an OutOfMemoryError: CUDA out of memory. Tried to allocate\n",
        "Runtime error during autotuning:\nCUDA error: invalid argument\nIgnoring this choice.\n",
        traceback("OSError: image file is truncated"),
        traceback("RuntimeError: CUDA out of memory."),
        members(0, 1),
        members(0, 1, 0, 1, size=2),
        "Waiting in store based barrier (world_size=4, worker_count=2, timeout=0:30:00)\n",
    ],
)
def test_what_the_training_goes_on_after_is_no_error(start):
    assert errors(start)
    assert errors(TRAINING + start + CHATTER)
    assert errors(start + TRAINING) == []


def test_output_that_was_flushed_after_a_fatal_error_does_not_excuse_it():
    fatal = traceback("KeyError: 1").replace("in main", "in <module>")
    assert errors(fatal + TRAINING) == ["rank-crashed"]
    assert errors(traceback("KeyError: 1") + TRAINING + banner(1, 0)) == ["rank-crashed"]
    assert errors("CUDA out of memory.\n" + TRAINING + PEER_CLOSED) == ["cuda-oom"]
    assert errors("CANCELLED DUE TO PREEMPTION\n" + TRAINING) == ["preempted"]


def test_a_port_that_a_launcher_did_without_hides_no_later_crash():
    assert errors(PORT_TAKEN + CHATTER + traceback("KeyError: 1")) == ["rank-crashed"]


def test_a_cancelled_job_is_said_to_be_so_unless_it_had_failed():
    for log in (CANCELLED + PEER_CLOSED, traceback("KeyboardInterrupt", "[rank0]: ")):
        (found,) = findings(TRAINING + log)
        assert found.code == "rank-killed" and "cancelled" in found.summary
    assert codes(timeout(0) + CANCELLED) == ["watchdog-timeout"]
    assert "Segmentation" in findings("Segmentation fault\n" + CANCELLED)[0].summary


def test_an_error_that_is_a_metric_ends_nothing():
    assert errors("Error: 0.12\nReconstructionError: 3.1e-4\n") == []
    assert errors("KeyError: 0.5\n")


def test_the_watchdogs_last_words_alone_are_no_bill_of_health():
    lead = "[E ProcessGroupNCCL.cpp:461] "
    assert errors(lead + "To avoid data inconsistency, we are taking the entire process down.")
    (found,) = findings(lead + "Some NCCL operations have failed or timed out.")
    assert "Some NCCL operations" in found.summary
