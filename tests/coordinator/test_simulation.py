"""A share of the benchmark's fault schedules, and planted bugs that the rules must notice."""

import math

import pytest

from machines import machine, spec
from muster_analysis.watch import idle_gpus
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import queued
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import accounts, limits, packing, preemption, reservations
from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.state import worker_sync
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.storage.store import Store, StoreError
from muster_proto import job_pb2
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import SyncRequest
from muster_worker.attempt import reconcile
from muster_worker.observe.idleness import Idleness
from simulation import FillingLogs, FillingStore, Simulation, Violation, reason, simulate


def test_no_schedule_of_faults_breaks_a_rule():
    # In 1533 a victim shares a GPU with an outsider, in 2653 an idle GPU is kept for another job,
    # and in 4718 a worker twice restarts while it is called. In 2839 a job starts just before room
    # is made beside it, in 3516 and 4511 a node that is split by GPU comes back without any, and in
    # 4088 a share can join a GPU and leave the idle one to the job ahead. In 7511 a job that was
    # promised one node starts on another, and is preempted there. In 41576 a CPU job starts on a
    # node whose cores are overdrawn, in 53711 two jobs are promised a victim's nodes, and in 71216
    # a range would need a victim only for its most.
    endings = simulate(
        [*range(200), 1533, 2653, 2839, 3516, 4088, 4511, 4718, 7511, 41576, 53711, 71216]
    )
    assert min(endings[job_pb2.JOB_STATE_SUCCEEDED], endings[job_pb2.JOB_STATE_FAILED]) > 100


def test_a_seed_replays():
    first, second = Simulation(7), Simulation(7)
    assert (first.run(), first.story) == (second.run(), second.story)


def _forget_owners(patch):
    patch.setattr(LiveNode, "taken", lambda self, but=None: set())


def _recover_only_running_jobs(patch):
    read = Store.open_jobs
    patch.setattr(Store, "open_jobs", lambda self: [row for row in read(self) if row[1].parts])


def _ignore_failed_commits(patch):
    rows = FillingStore.rows

    def forgetful(self, query, *values):
        lost = self.full and query.startswith("UPDATE jobs SET ended")
        return [] if lost else (Store.rows if query == "COMMIT" else rows)(self, query, *values)

    patch.setattr(FillingStore, "rows", forgetful)


def _launch_again_after_a_crash(patch):
    def start_worker(self):
        self.powered = self.working = True
        self.shims.clear()

    def claim(self, runner, placement):
        return True

    patch.setattr("model_worker.ModelNode.start_worker", start_worker)
    patch.setattr("model_worker.ModelNode._claim", claim)
    patch.setattr(reconcile, "answer_without_memory", lambda assignment: None)


def _ignore_request_keys(patch):
    add = Store.add_job
    patch.setattr(Store, "add_job", lambda self, job, key: add(self, job, ""))


def _acknowledge_unwritten_output(patch):
    append = FillingLogs.append
    patch.setattr(
        FillingLogs,
        "append",
        lambda self, node, push: push.end if self.full else append(self, node, push),
    )


def _never_stop_old_attempts(patch):
    patch.setattr(reconcile, "unwanted", lambda attempts, assignments: [])


def _overfill_cards(patch):
    cards = packing.open_cards
    patch.setattr(packing, "open_cards", lambda shares: cards((gpu, 1) for gpu, _ in shares))


def _forget_what_owners_hold(patch):
    patch.setattr(SharedQueue, "_holding", lambda *_: limits.Holding("", 0, False, 0, 0))


def _stop_every_preemptible_job(patch):
    plan = preemption.plan

    def greedy(job, rooms, reserved, borrowed, now):
        ids = {t.id for r in rooms for t in r.tenants if preemption.gives_way(t, job, borrowed)}
        eviction = plan(job, rooms, reserved, borrowed, now)
        return eviction and eviction._replace(victims=sorted(ids))

    patch.setattr(preemption, "plan", greedy)


def _keep_no_promise(patch):
    patch.setattr(reservations, "_promised_away", lambda job, room: None)


def _never_release(patch):
    patch.setattr(queued, "release", lambda job: None)


def _count_a_share_as_a_gpu(patch):
    patch.setattr(accounts, "gpus_of", lambda node: len(node.gpus))


def _promise_any_host(patch):
    patch.setattr(HostRoom, "holds", lambda *_: True)


def _give_a_range_every_gpu(patch):
    patch.setattr(HostRoom, "most_gpus", lambda *_: math.inf)


def _take_unknown_for_idle(patch):
    note = Idleness.note

    def gullible(self, gpus, now):
        note(self, [type(g)(utilisation_percent=g.utilisation_percent) for g in gpus], now)

    patch.setattr(Idleness, "note", gullible)


def _warn_at_the_end(patch):
    patch.setattr(idle_gpus, "WARN_AT", 1)


def _never_see_idleness(patch):
    patch.setattr(worker_sync, "gpus_idle_s", lambda *_: None)


def _forget_idleness_at_a_restart(patch):
    patch.setattr("model_worker.Idleness", lambda count, _: Idleness(count, AttemptStatus()))


# Seeds that are tried first, only to save time.
RARE = {
    _acknowledge_unwritten_output: [38],
    _stop_every_preemptible_job: [97],
    _take_unknown_for_idle: [27],
    _forget_idleness_at_a_restart: [188],
}


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (_forget_owners, "has two owners"),
        (_recover_only_running_jobs, "was acknowledged, and is lost"),
        (_ignore_failed_commits, "not as it was committed|is lost"),
        (_launch_again_after_a_crash, "was started twice"),
        (_ignore_request_keys, "made a second job"),
        (_acknowledge_unwritten_output, "its log is not whole"),
        (_never_stop_old_attempts, "never ended"),
        (_overfill_cards, "beyond its memory"),
        (_forget_what_owners_hold, "GPUs is passed"),
        (_stop_every_preemptible_job, "preempted for nothing"),
        (_keep_no_promise, "took the room"),
        (_never_release, "never ended"),
        (_count_a_share_as_a_gpu, "do not add up"),
        (_promise_any_host, "beyond its cores or its memory"),
        (_give_a_range_every_gpu, "beyond its cores or its memory"),
        (_take_unknown_for_idle, "was not known to be|was idle for 0 s"),
        (_warn_at_the_end, "no time to answer"),
        (_never_see_idleness, "never ended"),
        (_forget_idleness_at_a_restart, "was idle for"),
    ],
)
def test_a_planted_bug_is_noticed(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=complaint):
        simulate([*RARE.get(plant, ()), *range(200)])


def _cluster_with_a_job():
    cluster = SharedQueue(FillingStore(), 1, node_timeout_s=1)
    cluster.hear("a", SyncRequest(machine=machine(2)), 1)
    wanted = spec(2, command=[b"train.py"], python="/python", workdir=b"/")
    return cluster, cluster.jobs.find(cluster.submit(wanted, "owner", "key", "uid", 1))


def test_a_job_that_stops_fitting_waits_a_while_and_is_then_refused():
    cluster, job = _cluster_with_a_job()
    cluster.hear("a", SyncRequest(machine=machine(0)), 2)
    cluster.schedule(2)
    assert "waiting for a node to join or recover" in reason(cluster, job.info.id, 2)
    cluster.schedule(100)
    assert (job.info.state, job.info.cause) == (job_pb2.JOB_STATE_REJECTED, "never-fits")


def test_a_full_disk_does_not_make_a_node_seem_silent():
    cluster, _ = _cluster_with_a_job()
    cluster.store.full = True
    with pytest.raises(StoreError):
        cluster.hear("a", SyncRequest(machine=machine(4)), 50)
    assert cluster.nodes.is_up("a", 50)


def test_one_pass_cancels_a_whole_chain_and_gives_the_rest_their_places():
    cluster, first = _cluster_with_a_job()
    cluster.nodes.drain("a", None, "for repair", 1)

    def submit(**fields):
        wanted = spec(2, command=[b"train.py"], python="/python", workdir=b"/", **fields)
        return cluster.submit(wanted, "owner", "", "uid", 1)

    last = first.info.id
    for _ in range(50):
        last = submit(after=[last])
    others = [job_pb2.JobInfo(id=submit(priority=priority)) for priority in (0, 5)]
    with cluster.jobs.changing(2, first):
        lifecycle.cancel(first, None, 2)
    cluster.schedule(2)
    for info in others:
        cluster.explain(info, 2)
    assert list(cluster.jobs) == [info.id for info in others]
    assert [info.queue_place for info in others] == [2, 1]
    assert cluster.jobs.find(last).info.cause == "dependency-failed"
