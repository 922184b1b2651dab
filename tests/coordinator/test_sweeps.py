import os
import signal
import subprocess
import sys

import pytest

from muster_analysis.findings import ERROR, finding
from muster_coordinator import lifecycle
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import admission
from muster_coordinator.storage import store
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.service_pb2 import SubmitSweepRequest, SyncRequest

SPEC = JobSpec(name="t", command=[b"t.py", b"{x}", b"{y}"], python="/python", workdir=b"/")


def request_of(count, other=1, **grid):
    values = {"x": [f"v{n}" for n in range(count)], "y": list(map(str, range(other)))}
    parameters = [{"name": name, "values": each} for name, each in values.items()]
    return SubmitSweepRequest(spec=SPEC, grid={"parameters": parameters, **grid})


def queue_on(database):
    queue = SharedQueue(database, 0)
    queue.hear("a", SyncRequest(machine={"cpus": 64}), 0)
    return queue


def placed(queue):
    queue.schedule(0)
    return sorted(map(int, queue.jobs.placed))


def end(queue, job_id, message=None, line=3):
    with queue.jobs.changing(0, job := queue.jobs[str(job_id)]):
        if message:
            sites = [{"file": "t.py", "line": line}]
            lifecycle.record(job, [finding("rank-crashed", ERROR, message, sites=sites)])
        lifecycle.end(job, job_pb2.JOB_STATE_FAILED if message else job_pb2.JOB_STATE_SUCCEEDED, 0)


def test_a_sweep_runs_a_few_at_once_and_what_comes_after_waits_for_all():
    queue = queue_on(store.Store())
    for _ in range(2):  # a repeated request makes one sweep
        assert queue.submit_sweep(request_of(2, 2, max_running=3), "ann", "key", "u", 0) == "s1"
    assert [job.info.command for job in queue.jobs.values()] == [
        *("t.py v0 0", "t.py v0 1", "t.py v1 0", "t.py v1 1")
    ]
    queue.submit(SPEC, "ann", "", "v", 0)
    after = JobSpec(after=["s1"])
    after.MergeFrom(SPEC)
    queue.submit(after, "ann", "", "w", 0)
    assert placed(queue) == placed(queue) == [1, 2, 3, 5]
    assert queue.report("s1").job.counts == {"preflight": 3, "queued": 1}
    for job_id in (1, 2, 3):
        end(queue, job_id)
    assert placed(queue) == [4, 5]
    end(queue, 4)
    assert placed(queue) == [5, 6]
    page = {"owner": None, "before": 99, "limit": 9}
    assert queue.sweeps.stored.folded_page(ended=False, **page) == ["6", "5"]
    assert queue.sweeps.stored.folded_page(ended=True, **page) == ["s1"]


@pytest.mark.parametrize(
    ("fifth", "held"),
    [
        (("KeyError: v4 at step 9", 3), True),
        (("KeyError: v4 at step 9", 4), False),
        (("ValueError: v4 at step 9", 3), False),
        ((None, 0), False),
    ],
)
def test_only_five_like_crashes_hold_a_sweep_and_a_restart_changes_nothing(fifth, held):
    queue = queue_on(database := store.Store())
    queue.submit_sweep(request_of(7, max_running=1), "ann", "", "u", 0)
    for n in range(5):
        assert placed(queue) == [n + 1]
        end(queue, n + 1, *(fifth if n == 4 else (f"KeyError: v{n} at step {n}", 3)))
    queue = queue_on(database)
    assert placed(queue) == ([] if held else [6])
    report = queue.report("s1")
    assert specs.is_held(report.job) == held
    if held:
        assert "KeyError: v0" in report.findings[0].summary
        queue.sweeps.release(queue.sweeps.find("s1"))
        assert placed(queue_on(database)) == [6]


def test_a_sweep_past_the_limit_is_refused_before_it_is_expanded():
    queue = queue_on(store.Store())
    queue.submit(SPEC, "ann", "", "u", 0)
    for request in (request_of(100, 100), request_of(100_000, 100_000)):
        with pytest.raises(admission.TooMany, match="one user may have 10,000"):
            queue.submit_sweep(request, "ann", "", "u", 0)
    with pytest.raises(admission.Refused, match="out of range"):
        queue.submit_sweep(request_of(2, only=[1, 2]), "ann", "", "u", 0)
    assert len(queue.jobs) == 1


# Kills itself at the Nth statement of a submission, or else says how many there were.
KILLED = """
import itertools, os, sys
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.storage.store import Store
from muster_proto.service_pb2 import SubmitSweepRequest

statements = itertools.count(1)
class Doomed(Store):
    def rows(self, *query):
        found = super().rows(*query)
        if armed and next(statements) == int(sys.argv[2]):
            os.kill(os.getpid(), 9)
        return found

armed = False
queue, armed = SharedQueue(Doomed(sys.argv[1]), 0), True
queue.submit_sweep(SubmitSweepRequest.FromString(sys.stdin.buffer.read()), "ann", "key", "u", 0)
print(next(statements) - 1)
"""


def test_a_kill_in_the_middle_of_a_submission_leaves_the_whole_sweep_or_none(tmp_path):
    request = request_of(30, 10)
    request.spec.environment.append(
        b"A=" + os.urandom(10_000).hex().encode()
    )  # past SQLite's cache

    def submit(at):
        command = [sys.executable, "-c", KILLED, tmp_path / f"{at}.db", str(at)]
        return subprocess.run(command, input=request.SerializeToString(), stdout=subprocess.PIPE)

    last = int(submit(0).stdout)
    for at, jobs in ((last // 2, 0), (last - 1, 0), (last, 300)):
        assert submit(at).returncode == -signal.SIGKILL
        queue = SharedQueue(store.Store(tmp_path / f"{at}.db"), 0)
        assert (len(queue.jobs), bool(queue.info_of("s1"))) == (jobs, bool(jobs))
        assert queue.submit_sweep(request, "ann", "key", "u", 0) == "s1"  # as a client tries again
        assert len(queue.jobs) == len(queue.report("s1").sweep.jobs) == 300
