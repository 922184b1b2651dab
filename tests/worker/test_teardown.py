"""Teardown's limits, which no process here can really be made to meet."""

import os

from muster_worker.shim import teardown


def test_a_process_that_outlives_sigkill_is_reported_and_not_waited_for(monkeypatch):
    signals = []
    monkeypatch.setattr(teardown, "descendants", lambda: [77])
    monkeypatch.setattr(teardown, "send", lambda pids, number: signals.extend([number] * len(pids)))
    ending = teardown.Teardown(
        ranks=[], spare=(), copier=0, kill_cgroup=lambda: None, patience_s=2, deadline=0
    )
    assert [ending.advance(now) for now in (0, 1, 2, 3)] == [False, False, False, True]
    assert ending.survivors == [77] and signals[0] == 15 and signals[-1] == 9


def test_a_leaders_pid_that_is_no_longer_ours_is_never_a_target(tmp_path):
    assert teardown.rank_processes(str(tmp_path), [os.getppid()]) == {}
