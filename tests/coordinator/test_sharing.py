"""Preemption, limits, holds and shared GPUs, on the real queue with model nodes."""

import math

import pytest

from model_lab import ModelLab
from model_worker import OUTGROWS
from muster_analysis.findings import ERROR, finding
from muster_analysis.report.events import describe
from muster_analysis.watch import gpu_share
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import queued
from muster_coordinator.scheduling.admission import NeverFits, OverLimit, Refused
from muster_proto.contract_json import word
from muster_proto.job_pb2 import AttemptNode, JobState
from muster_proto.sharing_pb2 import Limits

G = 1 << 30


def states(*jobs):
    return " ".join(word(JobState, job.info.state) for job in jobs)


def preemptions(*jobs):
    return [sum(attempt.HasField("preempted_by") for attempt in job.attempts) for job in jobs]


def place(job):
    return job.info.place


def test_a_preempted_job_keeps_its_place_and_its_restarts_though_it_exits_with_0():
    lab = ModelLab(2)
    victim = lab.start(2, seconds=100, preemptible=True)
    later = lab.start(2)
    urgent = lab.start(2, seconds=50, owner="bob", priority=1)
    assert states(victim, later, urgent) == "queued queued running"
    assert "attempt 1 is stopping: preempted" in map(describe, victim.events)
    lab.run(60)
    assert states(victim, later, urgent) == "running queued succeeded"
    lab.run(200)
    assert (states(victim), victim.restarts, victim.info.cause) == ("succeeded", 0, "")
    assert [found.code for found in victim.findings] == ["preempted"]


@pytest.mark.parametrize(
    ("running", "wanted", "stopped"),
    [
        ((1, 1, 1, 1), 2, [0, 0, 1, 1]),
        ((2, 1, 1), 2, [1, 0, 0]),
        ((2, 1), 2, [0, 1]),
        ((1, 2, 1), 3, [0, 1, 1]),
        ((1,) * 4, 4, [1] * 4),
    ],
)
def test_the_fewest_and_then_the_youngest_jobs_give_way(running, wanted, stopped):
    lab = ModelLab(4)
    jobs = [lab.start(gpus, preemptible=True) for gpus in running]
    assert (states(lab.start(wanted, priority=1)), preemptions(*jobs)) == ("running", stopped)


def test_nothing_is_stopped_unless_that_lets_the_job_start():
    lab = ModelLab(2)
    firm, soft = lab.start(1), lab.start(1, preemptible=True, priority=1)
    waiting = [lab.start(2, priority=5), lab.start(1, priority=1)]
    assert (states(*waiting), preemptions(firm, soft)) == ("queued queued", [0, 0])


def test_a_job_on_two_nodes_is_one_victim_and_cpu_jobs_give_way_too():
    lab = ModelLab(2, 2)
    wide = lab.start(1, min_nodes=2, preemptible=True)
    small = [lab.start(1, preemptible=True) for _ in range(2)]
    assert states(lab.start(1, min_nodes=2, priority=1)) == "running"
    assert preemptions(wide, *small) == [1, 0, 0]
    lab = ModelLab(0)
    cpu = [lab.start(0, ranks_per_node=4, preemptible=True) for _ in range(2)]
    assert (states(lab.start(0, priority=1)), preemptions(*cpu)) == ("running", [0, 1])


def test_a_cancel_ends_a_job_that_is_giving_way_and_a_restart_forgets_no_promise():
    lab = ModelLab(2)
    jobs = [lab.start(1, preemptible=True) for _ in range(2)]
    urgent = lab.submit(2, priority=1)
    lab.run(2)
    assert lab.why(urgent) == "waiting for preempted jobs to save and stop"
    with lab.cluster.jobs.changing(lab.now, jobs[0]):
        lifecycle.cancel(jobs[0], None, lab.now)
    lab.restart()
    lab.run(20)
    found = [lab.cluster.jobs.find(job.info.id) for job in (*jobs, urgent)]
    assert (states(*found), found[0].info.cause) == ("cancelled queued running", "")


def test_a_job_that_never_launches_stops_preempting(monkeypatch):
    lab = ModelLab(1)
    victim = lab.start(1, preemptible=True)
    urgent, node = lab.submit(1, priority=1), lab.nodes["n0"]
    claim = node._claim
    monkeypatch.setattr(
        node, "_claim", lambda r, p: r.assignment.job_id != urgent.info.id and claim(r, p)
    )
    lab.run(600)
    assert 0 < preemptions(victim)[0] <= 3


def test_a_submission_over_a_limit_is_refused_with_the_limit():
    lab = ModelLab(4, 4)
    lab.cluster.set_limits("", Limits(max_gpus=2, max_priority=3, max_time_s=3600))
    lab.cluster.set_limits("bob", Limits(max_gpus=math.inf))
    lab.restart()
    for fields, said in (
        ({"gpus": 3}, "limit of 2 GPUs"),
        ({"gpus": 2, "min_nodes": 2}, "limit of 2 GPUs"),
        ({"priority": 4, "owner": "bob"}, "limit of 3"),
        ({"time_limit_s": 3601}, "--time is over your limit"),
        ({"shutdown_timeout_s": 301}, "pass your limit of 60 min by 5 min at most"),
        ({"time_is_off": True}, "--time is over your limit"),
    ):
        with pytest.raises(OverLimit, match=said):
            lab.submit(**fields)
    assert lab.submit(4, owner="bob").spec.time_limit_s == 3600
    shells = [lab.submit(time_limit_s=seconds, time_is_default=True) for seconds in (7200, 60)]
    assert [shell.info.time_limit_s for shell in shells] == [3600, 60]
    lab.cluster.set_limits("bob", Limits(), ["max_gpus"])
    assert not lab.cluster.limits.users
    for bad in (Limits(max_gpus=-1), Limits(max_gpus=math.nan), Limits(max_time_s=0)):
        with pytest.raises(Refused):
            lab.cluster.set_limits("", bad)


def test_a_job_waits_for_its_limit_and_its_owners_small_jobs_do_not_starve_it():
    lab = ModelLab(4, 4)
    lab.cluster.set_limits("", Limits(max_gpus=3))
    first, large, small = lab.start(1, seconds=100), lab.start(3), lab.start(1)
    ranged = lab.start((1, 4), owner="bob")
    assert lab.why(large) == "waiting within ann's limit of 3 GPUs at once"
    assert lab.why(small).endswith(f"behind job {large.info.id}")
    assert len(ranged.attempts[0].nodes[0].gpus) == 3
    lab.run(100)
    assert states(first, large, small) == "succeeded running queued"


def test_preemptible_jobs_borrow_idle_gpus_and_give_them_back_to_their_equals():
    lab = ModelLab(4)
    lab.cluster.set_limits("", Limits(max_gpus=2))
    anns = [lab.start(1, preemptible=True) for _ in range(4)]
    assert states(*anns) == "running running running running"
    bobs = [lab.start(1, owner="bob", preemptible=True) for _ in range(3)]
    lab.run(1000)
    assert (states(*bobs), preemptions(*anns, *bobs)) == (
        "running running queued",
        [0, 0, 1, 1, 0, 0, 0],
    )


def test_a_held_job_is_passed_over_and_keeps_no_room():
    lab = ModelLab(2)
    held = lab.submit(2)
    with lab.cluster.jobs.changing(lab.now, held):
        queued.hold(held, "root", admin=True)
        queued.hold(held, "ann", admin=False)
    assert (states(lab.start(1, seconds=30)), lab.why(held)) == ("running", "held by root")
    with lab.cluster.jobs.changing(lab.now, held):
        queued.release(held)
    lab.run(60)
    assert (states(held), [*map(describe, held.events[1:3])]) == ("running", ["held", "released"])


def test_shares_fill_one_gpu_before_the_next_and_none_in_use_is_tested():
    lab = ModelLab(2, 2)
    jobs = [lab.start(gpu_share_bytes=size * G) for size in (12, 12, 11, 5, 5)]
    assert [*map(place, jobs)] == ["n0:0", "n0:1", "n0:0", "n0:1", "n0:1"]
    assert lab.tests == [("n0", 0), ("n0", 1)]
    assert place(lab.start(2)) == "n1:0, 1"
    assert "8.5 GiB, contexts included" in lab.why(lab.start(gpu_share_bytes=8 * G))
    with pytest.raises(NeverFits, match="the largest GPU has 24 GiB"):
        lab.submit(gpu_share_bytes=24 * G)
    with pytest.raises(Refused, match="one GPU"):
        lab.submit(2, gpu_share_bytes=G)


def test_a_stream_of_shares_does_not_starve_a_job_that_wants_the_whole_gpu():
    lab = ModelLab(1)
    lab.start(gpu_share_bytes=G, seconds=70)
    whole = lab.submit(1, owner="bob")
    for _ in range(12):
        lab.start(gpu_share_bytes=G, seconds=70)
    assert states(whole) == "running"


def test_only_the_job_that_outgrows_its_share_is_stopped_and_it_is_not_restarted():
    lab = ModelLab(1)
    neighbour = lab.start(gpu_share_bytes=G)
    greedy = lab.start(gpu_share_bytes=G, code=OUTGROWS, max_restarts=2)
    assert states(neighbour, greedy) == "running failed"
    assert (greedy.info.cause, len(greedy.attempts)) == ("limit-exceeded", 1)


def test_a_shared_gpu_is_freed_only_if_all_of_its_jobs_give_way():
    lab = ModelLab(2)
    jobs = [lab.start(gpu_share_bytes=11 * G, preemptible=bool(n)) for n in range(4)]
    assert (states(lab.start(1, priority=1)), preemptions(*jobs)) == ("running", [0, 0, 1, 1])


@pytest.mark.parametrize(("free", "codes"), [("12.50 GiB", ["limit-exceeded"]), ("20.00 MiB", [])])
def test_torchs_refusal_is_put_down_to_the_share_only_if_the_gpu_had_room(free, codes):
    said = (
        "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 23.65 GiB "
        f"of which {free} is free. 10.00 GiB allowed;"
    )
    crashes = [finding("cuda-oom", ERROR, evidence=[said])]
    assert [
        f.code for f in gpu_share.refused_by_torch(AttemptNode(share_bytes=G), crashes)
    ] == codes
