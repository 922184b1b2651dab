"""What a coordinator does to stay quick with many jobs and nodes, which nobody must notice."""

import random

import pytest

from machines import machine
from model_lab import ModelLab
from muster_coordinator.scheduling import admission, queue, scheduler
from muster_proto import job_pb2
from muster_proto.service_pb2 import SyncRequest
from muster_proto.sharing_pb2 import Limits


def _history(seed):
    """Each job's standing as time passes, and then where and when it ran."""
    pick, lab = random.Random(seed).choice, ModelLab(4, 2)
    if seed % 2:
        lab.cluster.set_limits("", Limits(max_gpus=4))
    kinds = [
        {"gpus": pick((0, 1, 2, 4)), "owner": pick("ab"), "priority": pick((0, 0, 1)),
         "time_limit_s": pick((None, 40))}
        for _ in range(4)
    ]  # fmt: skip
    jobs, seen = [lab.submit(seconds=pick((3, 20)), **pick(kinds)) for _ in range(40)], []
    while lab.cluster.jobs:
        lab.run(25)
        lab.cluster.schedule(lab.now)
        for job in jobs:
            lab.cluster.explain(info := job_pb2.JobInfo(id=job.info.id), lab.now)
            seen.append((info.queue_place, info.activity))
    return seen, [(job.info.started_at, job.info.place) for job in jobs]


@pytest.mark.parametrize("seed", range(4))
def test_reading_part_of_the_queue_decides_and_says_the_same_as_reading_all(seed, monkeypatch):
    partly = _history(seed)
    monkeypatch.setattr(queue, "READ_BEYOND", 1000)
    assert partly == _history(seed)


def test_a_pass_on_a_full_cluster_reads_only_the_first_of_jobs_that_are_alike(monkeypatch):
    lab, read, schedule = ModelLab(2), [], scheduler.schedule
    lab.start(2)
    jobs = [lab.submit(1) for _ in range(100)]
    monkeypatch.setattr(
        scheduler, "schedule", lambda ready, *rest: read.extend(ready) or schedule(ready, *rest)
    )
    lab.cluster.schedule(lab.now)
    assert len(read) == queue.READ_BEYOND
    assert lab.why(jobs[-1]) == "waiting for 1 GPU; the most free on a node is 0"
    assert list(lab.cluster.queue_head(lab.now)) == [job.info.id for job in jobs[:50]]


def test_only_a_job_that_could_change_something_calls_for_a_pass():
    lab = ModelLab(2)
    lab.start(1)
    for _ in range(10):
        lab.submit(2)
    lab.cluster.schedule(lab.now)
    lab.cluster.explain(info := job_pb2.JobInfo(id=lab.submit(2).info.id), lab.now)
    assert (info.queue_place, info.activity[:18]) == (11, "waiting for 2 GPUs")
    assert not lab.cluster.changes.needs_scheduling
    lab.submit(1)
    assert lab.cluster.changes.needs_scheduling


def test_each_job_gets_its_own_environment_however_long_it_has_waited():
    lab = ModelLab(1)
    wanted = [[b"A=1", b"B=2"], [b"A=1", b"B=2"], [], [b"A=3"]]
    ids = [lab.submit(1, seconds=5, environment=each).info.id for each in wanted]
    given, started = {}, lab.started

    def note(name, assignment):
        given[assignment.job_id] = list(assignment.spec.environment)
        started(name, assignment)

    lab.started = note
    lab.run(12)
    lab.restart()
    lab.run(100)
    assert [given[job_id] for job_id in ids] == wanted


def test_environments_that_are_kept_once_still_count_for_each_job(monkeypatch):
    monkeypatch.setattr(admission, "MAX_BYTES", 25_000)
    lab, large = ModelLab(1), [b"A=" + b"1" * 10_000]
    lab.submit(environment=large)
    lab.submit(environment=large)
    with pytest.raises(admission.TooMany):
        lab.submit(environment=large)


def test_a_node_that_changes_its_gpus_changes_what_is_admitted():
    lab = ModelLab(2)
    with pytest.raises(admission.NeverFits):
        lab.submit(4)
    lab.cluster.hear("n0", SyncRequest(machine=machine(4)), lab.now)
    lab.submit(4)


@pytest.mark.parametrize(
    ("nodes", "calm_s", "stall_s"), [(63, 0, 0), (256, 0.5, 0.25), (1100, 2, 1)]
)
def test_only_a_large_cluster_asks_for_gaps_between_reports(nodes, calm_s, stall_s):
    gaps = ModelLab(*[0] * nodes).cluster.orders("n0").gaps
    assert (gaps.calm_s, gaps.stall_s) == (calm_s, stall_s)


def test_stalls_on_many_nodes_at_once_cannot_flood_the_coordinator():
    lab = ModelLab(*[0] * 256)
    for still, stall_s in ((True, 0.5), (False, 0.25)):
        request = SyncRequest(attempts=[{"ranks": [{"heartbeat": {"still": still}}]}])
        for name in lab.nodes:
            lab.cluster.hear(name, request, lab.now)
        assert lab.cluster.orders("n0").gaps.stall_s == stall_s


def test_a_node_is_told_of_new_gaps_when_it_is_next_heard():
    lab = ModelLab(*[0] * 256)
    stalled = SyncRequest(attempts=[{"ranks": [{"heartbeat": {"still": True}}]}])
    for name in lab.nodes:
        lab.cluster.orders(name)
    lab.cluster.changes.nodes.clear()
    for name in list(lab.nodes)[:130]:
        lab.cluster.hear(name, stalled, lab.now)
    assert lab.cluster.changes.nodes == {"n128", "n129"}


@pytest.mark.parametrize(("op", "stall_s"), [("all_reduce", 0.25), ("broadcast", 0)])
def test_a_node_need_not_leave_a_gap_before_the_sample_that_would_prove_a_mismatch(op, stall_s):
    lab = ModelLab(2, *[0] * 255)
    lab.start(2)
    report = lab.nodes["n0"].report(with_machine=False)
    status = report.attempts[0]
    for number, entered in enumerate(("all_reduce", op)):
        beat = status.ranks.add(rank=number, pid=10 + number).heartbeat
        beat.still = beat.call.communicates = True
        beat.groups.add(name="0", ranks=[0, 1], entered=5)
        beat.collectives.add(group="0", sequence=5, op=entered, pending=True)
    status.sample += 1
    lab.cluster.hear("n0", report, lab.now)
    assert lab.cluster.orders("n0").gaps.stall_s == stall_s
    assert ("n0" in lab.cluster.changes.nodes) == (stall_s == 0)
    assert lab.cluster.orders("n1").gaps.stall_s == 0.25

    went_on = SyncRequest(attempts=[status])
    went_on.attempts[0].sample += 1
    went_on.attempts[0].ranks[1].heartbeat.still = False
    lab.cluster.hear("n0", went_on, lab.now + 1)
    assert lab.cluster.orders("n0").gaps.stall_s == 0.25
