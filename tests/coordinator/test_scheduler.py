"""Who starts where, and what the others are told."""

import math
import random

import pytest

from machines import machine, spec
from muster_coordinator.scheduling import scheduler
from muster_coordinator.scheduling.needs import ALL, Need, Waiting, need_of
from muster_coordinator.scheduling.rooms import Room, Tenant, why_never
from muster_proto.job_pb2 import GpuRequest, JobSpec

NOW = 100.0


def room(name="a", gpus=4, tenants=(), model="A100", gib=80, foreign=0, cpus=8, **fields):
    every = list(machine(gpus).gpus)
    for gpu in every:
        gpu.model, gpu.memory_bytes = model, int(gib * 2**30)
    unassigned = every[sum(tenant.gpus for tenant in tenants) :]
    return Room(name, cpus, every, unassigned, unassigned[foreign:], list(tenants), **fields)


def tenant(gpus, since=0.0, ends_by=math.inf):
    return Tenant(gpus, since, ends_by)


def job(order, gpus=1, nodes=1, owner="a", priority=0, limit=math.inf, at=50.0, most=0, **fields):
    need = Need(gpus, most or gpus, nodes, nodes, **fields)
    return Waiting(str(order), owner, priority, order, at, need, limit)


def decide(queue, rooms, in_use=None, usage=None):
    starts, reasons = scheduler.schedule(queue, rooms, in_use or {}, usage or {}, NOW)
    return {start.id: start.nodes for start in starts}, reasons


def started(*arguments, **options):
    return decide(*arguments, **options)[0]


def test_priority_beats_share_and_age():
    queue = [job(1, owner="b"), job(2, priority=1)]
    assert list(started(queue, [room()], in_use={"a": 8})) == ["2"]


def test_gpus_in_use_beat_recent_use_which_beats_age():
    queue = [job(1), job(2, owner="b")]
    assert list(started(queue, [room()], in_use={"a": 1}, usage={"b": 9e9})) == ["2"]
    assert list(started(queue, [room()], usage={"a": 10})) == ["2"]
    assert list(started(queue[::-1], [room()])) == ["1"]


def test_users_take_turns_within_one_pass():
    queue = [job(1), job(2), job(3), job(4, owner="b"), job(5, owner="b")]
    assert list(started(queue, [room(name) for name in "abcd"])) == ["1", "4", "2", "5"]


def test_the_tightest_fit_keeps_whole_nodes_free():
    assert started([job(1)], [room("a"), room("b", tenants=[tenant(3)])]) == {"1": ["b"]}


def test_a_range_gets_the_most_and_the_same_on_each_node():
    rooms = [room("a"), room("b", tenants=[tenant(1)]), room("c", tenants=[tenant(3)])]
    (start,), _ = scheduler.schedule([job(1, nodes=2, most=4)], rooms, {}, {}, NOW)
    assert (start.nodes, start.granted) == (["a", "b"], GpuRequest(min=3, max=3))


def test_all_nodes_start_together_or_none_does():
    assert not started([job(1, 4, nodes=2)], [room("a"), room("b", tenants=[tenant(1)])])


@pytest.mark.parametrize(
    "choice", [{"model": "4090"}, {"memory_bytes": 24 << 30}, {"only": frozenset("b")},
               {"excluded": frozenset("a")}],
)  # fmt: skip
def test_a_job_chooses_its_node(choice):
    rooms = [room("a", model="T4", gib=16), room("b", model="RTX 4090", gib=23.6)]
    assert started([job(1, **choice)], rooms) == {"1": ["b"]}


def test_only_a_job_that_shares_takes_gpus_in_outside_use():
    assert list(started([job(1), job(2, shares=True)], [room(foreign=4)])) == ["2"]


def test_cpu_jobs_fill_the_cores_and_one_may_outnumber_them():
    assert list(started([job(n, 0, cpus=4) for n in (1, 2, 3)], [room(gpus=0)])) == ["1", "2"]
    assert started([job(1, 0, cpus=64)], [room(gpus=0)])


def test_a_small_job_fills_a_gap_only_beside_a_job_older_than_the_wait():
    queue = [job(1, 4), job(2)]
    assert list(started(queue, [room(tenants=[tenant(2, since=0)])])) == ["2"]
    assert not started(queue, [room(tenants=[tenant(2, since=60)])])


def test_a_job_passes_only_if_its_time_limit_ends_before_the_room_appears():
    queue = [job(1, 4), job(2), job(3, limit=500), job(4, limit=50)]
    assert list(started(queue, [room(tenants=[tenant(2, ends_by=NOW + 60)])])) == ["4"]


def test_a_job_held_up_from_outside_keeps_no_room():
    assert list(started([job(1, 4), job(2)], [room(foreign=1)])) == ["2"]


def test_a_waiting_cpu_job_does_not_cost_a_gpu_job_its_kept_room():
    queue = [job(1, 0, cpus=8), job(2, 4), job(3)]
    assert not started(queue, [room(tenants=[tenant(2, since=60)], cpus_taken=1)])


def test_a_waiting_gpu_job_does_not_cost_a_cpu_job_its_kept_room():
    queue = [job(1, 4), job(2, 0, cpus=8), job(3, 0, cpus=1)]
    assert not started(queue, [room(tenants=[tenant(2)], cpus_taken=1)])


def test_all_gpus_of_several_nodes_keeps_room_on_nodes_of_one_size():
    late = [tenant(1, since=60)]
    rooms = [room("a", 8, late), room("b", 4, late), room("c", 4, late)]
    assert started([job(1, ALL, nodes=2), job(2)], rooms) == {"2": ["a"]}


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "large",
    [job(0, 4), job(0, 4, nodes=2), job(0, ALL, nodes=3), job(0, 0, cpus=8),
     job(0, 0, nodes=2, cpus=8)],
    ids=["node", "two nodes", "everything", "cores", "cores of two nodes"],
)  # fmt: skip
def test_an_endless_stream_of_small_jobs_does_not_starve_a_large_one(large, seed):
    rng, longest, arrives = random.Random(seed), 10, 30
    queue, running, passed = {}, [], 0
    for now in range(1, arrives + 4 * longest):
        running = [entry for entry in running if entry[-1] > now]
        for order in range(10 * now, 10 * now + 4):
            gpus, limit = rng.choice((0, 1, 2)), rng.choice((math.inf, longest, 3))
            queue[str(order)] = job(order, gpus, limit=limit, at=now, cpus=0 if gpus else 3)
        if now == arrives:
            queue["0"] = large._replace(queued_at=now)
            # Another large job, of the other kind, is ahead of it all the while.
            other = job(-1, 0, nodes=3, cpus=8) if large.need.max_gpus else job(-1, 4, nodes=3)
            queue["-1"] = other._replace(queued_at=now)
        rooms = [
            room(
                name,
                tenants=[held for node, held, _, _ in running if node == name],
                cpus_taken=sum(cpus for node, _, cpus, _ in running if node == name),
            )
            for name in "abc"
        ]
        for start in scheduler.schedule(queue.values(), rooms, {}, {}, now)[0]:
            if start.id == "0":
                assert passed > arrives / 2, "the stream kept the nodes busy"
                return
            small, passed = queue.pop(start.id), passed + 1
            held = tenant(start.granted.max, now, now + small.time_limit_s)
            ends = now + min(rng.randint(2, longest), small.time_limit_s)
            running += [(name, held, small.need.cpus, ends) for name in start.nodes]
    pytest.fail("the large job never started")


@pytest.mark.parametrize(
    ("queue", "rooms", "reason"),
    [
        ([job(9)], [], "waiting for a node to join"),
        ([job(9)], [room(open=False)], "waiting for nodes that are down, drained or unfit: a"),
        ([job(9, 2)], [room(foreign=3)], "waiting for 2 GPUs; the most free on a node is 1"),
        ([job(9, 0, cpus=4)], [room(cpus_taken=6)], "waiting for 4 cores"),
        ([job(9)], [room(preparing=True)], "waiting for another job's preflight"),
        ([job(1), job(9)], [room()], "waiting for another job's preflight"),
        ([job(1), job(2, 2), job(9)], [room()], "waiting for another job's preflight"),
        (
            [job(1, 4), job(9)],
            [room(tenants=[tenant(1, since=60)])],
            "waiting behind job 1, for which room is being kept",
        ),
    ],
)
def test_a_waiting_job_says_why(queue, rooms, reason):
    assert decide(queue, rooms)[1]["9"] == reason


@pytest.mark.parametrize(
    ("wanted", "why"),
    [
        (spec(8), None),
        (spec(9), "the job needs 9 GPUs, and no node qualifies (the most on one is 8)"),
        (spec(8, min_nodes=2), "8 GPUs on each of 2 nodes, and only one node qualifies"),
        (spec(1, gpu_model="H100"), "1 GPU matching 'h100', and no node qualifies"),
        (spec(1, gpu_memory_bytes=141 << 30), "1 GPU with 141 GiB, and no node qualifies"),
        (spec(1, node_names=["z"]), "there is no node z"),
        (JobSpec(gpus={"kind": "KIND_ALL"}, min_nodes=2), "only one node qualifies"),
    ],
)
def test_a_job_that_can_never_fit_is_told_so(wanted, why):
    rooms = {"a": room("a", 8, open=False), "b": room("b", 4, foreign=4)}
    said = why_never(need_of(wanted, (), True), rooms)
    assert said is None if why is None else why in said


def test_nothing_is_refused_before_a_node_has_joined():
    assert why_never(Need(8, 8), {}) is None
