"""Events, a job's history, the restart budget, and reports sent as changes."""

import pytest

from machines import machine, spec
from muster_analysis.findings import NOTE, WARNING, finding
from muster_analysis.report.contents import report_of
from muster_analysis.report.events import describe
from muster_coordinator import lifecycle
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.server import event_feed, metrics
from muster_coordinator.server.coordinator import Coordinator
from muster_coordinator.storage.logs import Logs
from muster_coordinator.storage.store import Store, StoreError
from muster_proto import event_pb2, job_pb2, report_changes
from muster_proto.event_pb2 import Event
from muster_proto.job_pb2 import Report
from muster_proto.service_pb2 import FollowResponse, SyncRequest
from muster_proto.state_pb2 import Job
from simulation import FillingStore, Simulation


@pytest.fixture
def cluster():
    cluster = SharedQueue(FillingStore(), 1, node_timeout_s=5)
    cluster.heard = []
    cluster.changes.subscribers.append(lambda event: cluster.heard.append(describe(event)))
    return cluster


def submit(cluster):
    wanted = spec(2, command=[b"train.py"], python="/python", workdir=b"/")
    return cluster.jobs[cluster.submit(wanted, "ann", "", "uid", 1)]


def test_a_nodes_transitions_are_published_once_each(cluster):
    for now in (1, 2):
        cluster.hear("a", SyncRequest(machine=machine(2)), now)
    cluster.nodes.drain("a", 1, "fan", 3)
    cluster.nodes.resume("a", None, 4)
    for now in (8, 9):
        cluster.pass_time(now)
    cluster.hear("a", SyncRequest(), 10)
    cluster.nodes.forget("a", 11)
    assert cluster.heard == ["joined", "up", "drained GPU 1", "resumed", "down", "up", "removed"]


def test_a_node_that_becomes_unfit_and_recovers_is_published(cluster):
    for now, why in enumerate(["", "the disk is full", "it is read-only", "", ""]):
        reported = machine(2)
        reported.unfit = why
        cluster.hear("a", SyncRequest(machine=reported), now)
    assert cluster.heard == ["joined", "up", "unfit", "fit"]


def test_the_metrics_show_a_node_that_cannot_write(cluster):
    for name, why in (("a", "the disk is full"), ("b", "")):
        reported = machine(2)
        reported.unfit = why
        cluster.hear(name, SyncRequest(machine=reported), 1)
    families = metrics.collect(Coordinator(cluster, Logs(), lambda: 1))
    (unfit,) = [family for family in families if family.name == "muster_node_unfit"]
    assert {sample.labels["node"]: sample.value for sample in unfit.samples} == {"a": 1, "b": 0}


def test_a_change_that_is_not_committed_is_not_published(cluster):
    job = submit(cluster)
    cluster.store.full = True
    with pytest.raises(StoreError), cluster.jobs.changing(2, job):
        lifecycle.cancel(job, None, 2)
    assert (cluster.heard, len(job.events)) == (["submitted by ann"], 1)
    cluster.store.full = False
    with cluster.jobs.changing(3, job):
        lifecycle.cancel(job, None, 3)
    stored = cluster.store.job(job.info.id)
    assert (
        cluster.heard
        == list(map(describe, stored.events))
        == ["submitted by ann", "ended: cancelled"]
    )


@pytest.mark.parametrize("seed", range(30))
def test_every_jobs_history_agrees_with_its_attempts_whatever_fails(seed):
    simulation = Simulation(seed)
    simulation.run()
    for job in simulation.ended.values():
        kinds = [event.kind for event in job.events]
        launched = [attempt for attempt in job.attempts if attempt.HasField("launched_at")]
        assert (kinds[0], kinds[-1]) == (
            event_pb2.EVENT_KIND_JOB_SUBMITTED,
            event_pb2.EVENT_KIND_JOB_ENDED,
        )
        assert kinds.count(event_pb2.EVENT_KIND_JOB_ENDED) == 1
        assert kinds.count(event_pb2.EVENT_KIND_JOB_STARTED) >= len(launched)
        preempted = sum(attempt.HasField("preempted_by") for attempt in launched)
        assert len(launched) - 1 - preempted <= job.restarts <= job.spec.max_restarts
        assert not job.info.HasField("running_since")


def test_a_job_that_an_older_release_stored_keeps_what_it_has_spent():
    store = Store()
    job = Job(
        spec={"max_restarts": 2}, attempts=[{"launched_at": 1, "ended_at": 2}, {"launched_at": 3}]
    )
    store.add_job(job, "")
    store.save_job(job)
    assert store.job("1").restarts == 1


def test_a_finding_is_known_by_what_it_is_about_and_not_by_its_words():
    job = Job()
    for words, ranks in (("rank 1 is slow", [1]), ("ranks 1, 2 are slow", [1, 2]), ("slower", [2])):
        lifecycle.record(job, [finding("audit-incomplete", NOTE, words, ranks=ranks)])
    for gpu, xid in ((0, "13"), (0, "31"), (1, "13"), (1, "13")):
        lifecycle.record(job, [finding("gpu-xid", WARNING, gpus=[gpu], subject=xid)])
    assert [found.code for found in job.findings] == ["audit-incomplete", *["gpu-xid"] * 3]
    assert job.findings[0].summary == "Ranks 1, 2 are slow."


def test_a_follower_that_falls_behind_or_outlives_a_restart_is_told(monkeypatch):
    monkeypatch.setattr(event_feed, "KEPT", 3)
    feed = event_feed.EventFeed()
    start = feed.cursor
    for number in range(5):
        feed.add(Event(at=number))
    late, timely = feed.after(start), feed.after(start + 3)
    assert (late.missed, [event.at for event in late.events]) == (True, [2, 3, 4])
    assert (timely.missed, [event.at for event in timely.events]) == (False, [3, 4])
    assert late.cursor == timely.cursor == feed.cursor


@pytest.mark.parametrize("seed", range(10))
def test_changes_rebuild_every_report_of_a_job(seed):
    simulation, reports, step = Simulation(seed), {}, Simulation._step

    def follow():
        step(simulation)
        for job_id in simulation.acknowledged.values():
            old, new = (
                reports.get(job_id, Report(schema=1)),
                report_of(simulation.store.job(job_id)),
            )
            response = FollowResponse(change=report_changes.between(old, new))
            reports[job_id] = report_changes.applied(old, response)
            assert reports[job_id] == new

    simulation._step = follow
    simulation.run()
    assert reports


def test_a_new_loss_is_sent_without_the_nodes_inventories():
    old = Report(
        attempts=[{"nodes": [{"machine": machine(8)}] * 16}],
        job={"state": job_pb2.JOB_STATE_RUNNING},
    )
    new = Report.FromString(old.SerializeToString())
    new.attempts[0].training.steps = 5
    change = report_changes.between(old, new)
    assert change.ByteSize() < 20 < 5000 < new.ByteSize()
    assert report_changes.applied(old, FollowResponse(change=change)) == new


def test_a_finding_that_takes_the_place_of_another_is_published(cluster):
    job = submit(cluster)
    with cluster.jobs.changing(2, job):
        lifecycle.record(job, [finding("time-limit", WARNING, "late")])
    with cluster.jobs.changing(3, job):
        del job.findings[0]
        lifecycle.record(job, [finding("straggler", WARNING, "slow")])
    assert [code for event in job.events for code in event.codes] == ["time-limit", "straggler"]
