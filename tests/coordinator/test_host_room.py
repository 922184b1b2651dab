"""Cores and memory in the queue."""

import math
import random

import pytest

from coordinator.test_scheduler import decide, job, room, started, tenant
from machines import machine, spec
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling import admission, scheduler
from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.rooms import Tenant
from muster_proto.host_share import HostShare, share_of
from muster_proto.service_pb2 import SyncRequest
from muster_proto.specs import CONTEXT_BYTES
from simulation import FillingStore

G = 1 << 30
WHOLE, QUARTER = HostShare(8, 64 * G), HostShare(2, 16 * G)


def host(*taken, split=False):
    left = HostRoom(WHOLE, WHOLE, QUARTER if split else HostShare())
    for share in taken:
        left = left.less(share)
    return left


def test_a_job_goes_where_its_memory_is_free_and_one_that_asks_for_none_goes_anywhere():
    def rooms():
        return [room("a", host=host(HostShare(0, 60 * G))), room("b", host=host())]

    assert started([job(1, host=HostShare(0, 8 * G))], rooms()) == {"1": ["b"]}
    assert started([job(1)], rooms()) == {"1": ["a"]}
    assert decide([job(1, host=HostShare(2, 8 * G))], rooms()[:1])[1]["1"] == (
        "waiting for 1 GPU plus 2 cores and 8 GiB of memory; "
        "a has the GPUs, but too few cores or too little memory left"
    )


def test_a_range_gets_no_more_gpus_than_there_are_shares_left():
    rooms = [room(host=host(HostShare(0, 20 * G), split=True))]
    (start,), _ = scheduler.schedule([job(1, most=4)], rooms, {}, {}, 0)
    assert start.granted.max == 2 and rooms[0].host.free == HostShare(4, 12 * G)


def test_a_share_of_a_gpu_brings_as_large_a_part_of_its_default():
    node = machine(4)
    node.cpus, node.isolation.memory_bytes, node.isolation.split_by_gpu = *WHOLE, True
    for gpu in node.gpus:
        gpu.memory_bytes = 80 * G
    wanted = spec(1, gpu_share_bytes=20 * G - CONTEXT_BYTES)
    assert share_of(wanted, node, 1) == HostShare(1, 4 * G)
    rooms = [room(host=host(HostShare(7, 60 * G), split=True))]
    assert started([job(1, share_bytes=20 * G)], rooms) and not any(rooms[0].host.free)


def test_default_shares_leave_backfilling_as_it_is():
    rooms = [room(tenants=[tenant(1, ends_by=500)], host=host(QUARTER, split=True))]
    assert started([job(1, 4), job(2, limit=10)], rooms) == {"2": ["a"]}


@pytest.mark.parametrize(
    ("ends_by", "size", "limit", "passes"),
    [
        (500, 20, 10, True),  # it is gone by then
        (500, 20, 1000, False),
        (500, 4, math.inf, True),  # both fit then
        (math.inf, 4, math.inf, True),
        (math.inf, 20, 10, False),
    ],
)
def test_a_job_that_waits_for_memory_keeps_no_gpu_idle_for_nothing(ends_by, size, limit, passes):
    held = HostShare(0, 40 * G)
    rooms = [room(tenants=[Tenant(0, -1, ends_by, host=held)], host=host(held))]
    large = job(1, 0, cpus=1, host=HostShare(0, 60 * G))
    small = job(2, limit=limit, host=HostShare(0, size * G))
    assert list(started([large, small], rooms)) == ["2"] * passes


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("gpus", [0, 1])
def test_no_more_is_promised_than_there_is_and_small_jobs_starve_no_large_one(gpus, split):
    rng, queue, running = random.Random(gpus), {}, []
    for now in range(1, 60):
        running = [held for held in running if held.ends_by > now]
        for order in range(10 * now, 10 * now + 3):
            asked, count = HostShare(rng.randint(0, 2), rng.randint(0, 20) * G), rng.randint(0, 1)
            queue[str(order)] = job(order, count, at=now, cpus=1 - count, host=asked)
        if now == 30:
            queue["0"] = job(0, gpus, at=now, cpus=1 - gpus, host=HostShare(0, 60 * G))
        node = room(tenants=running, host=host(*(held.host for held in running), split=split))
        for start in scheduler.schedule(queue.values(), [node], {}, {}, now)[0]:
            share = node.host.share(queue.pop(start.id).need.host, start.granted.max)
            running.append(Tenant(start.granted.max, now, now + rng.randint(2, 8), host=share))
        assert min(host(*(held.host for held in running)).free) >= 0
    assert "0" not in queue


def test_the_queue_counts_a_placed_job_and_refuses_one_that_no_node_can_hold():
    cluster, node = SharedQueue(FillingStore(), 1), machine(2)
    node.cpus, node.isolation.memory_bytes = WHOLE
    cluster.hear("a", SyncRequest(machine=node), 1)

    def submit(**asked):
        wanted = spec(0, command=[b"train.py"], python="/python", workdir=b"/", **asked)
        job_id = cluster.submit(wanted, "ann", "", str(asked), 1)
        cluster.schedule(1)
        return job_id in cluster.jobs.placed

    assert [submit(memory_bytes=size * G) for size in (40, 20, 10)] == [True, True, False]
    with pytest.raises(admission.NeverFits, match="none has more than 8 cores and 64 GiB"):
        submit(cpus=9)
