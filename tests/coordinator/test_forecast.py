"""When queued jobs are expected to start."""

import math

from machines import machine
from muster_coordinator.scheduling.forecast import expected_starts
from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.needs import ALL, Need, Waiting
from muster_coordinator.scheduling.rooms import Room, Tenant
from muster_proto.host_share import HostShare

NOW = 1000.0


def room(name, *tenants, gpus=4, **fields):
    """Each tenant is its GPUs and the time that it has left."""
    every = list(machine(gpus).gpus)
    idle = every[sum(count for count, _ in tenants) :]
    held = [Tenant(count, 0, NOW + left_s) for count, left_s in tenants]
    return Room(name, 8, every, idle, idle, held, **fields)


def waits(rooms, *queue):
    """Each job is its need and its time limit."""
    jobs = [Waiting(str(n), "ada", 0, n, 0, *job) for n, job in enumerate(queue)]
    starts = expected_starts(jobs, rooms, NOW)
    return [starts[job.id] - NOW if job.id in starts else None for job in jobs]


def test_each_job_starts_when_enough_limits_have_run_out_and_delays_the_next():
    rooms = [room("a", (2, 100), (2, 300)), room("b", (4, 200))]
    queue = (Need(2, 2), 50), (Need(4, 4), 1000), (Need(ALL, ALL), 10), (Need(4, 4, 2, 2), 10)
    assert waits(rooms, *queue) == [100, 200, 300, 1200]


def test_nothing_is_promised_behind_a_job_with_no_limit_or_on_a_closed_node():
    assert waits([room("a", (4, math.inf))], (Need(1, 1), 10)) == [None]
    assert waits([room("a", (4, 60))], (Need(4, 4), math.inf), (Need(1, 1), 10)) == [60, None]
    assert waits([room("a", open=False)], (Need(1, 1), 10)) == [None]


def test_a_gpu_that_a_stranger_holds_is_not_counted_on():
    node = room("a", (2, 60))
    node.idle = node.idle[:1]
    assert waits([node], (Need(4, 4), 10), (Need(3, 3), 10)) == [None, 60]


def test_a_job_also_waits_for_its_memory_and_holds_it_against_the_next():
    whole, taken = HostShare(8, 64), HostShare(0, 40)
    node = room("a", host=HostRoom(whole, whole).less(taken))
    node.tenants = [Tenant(0, 0, NOW + 100, host=taken)]
    large, small = Need(1, 1, host=taken), Need(1, 1, host=HostShare(0, 20))
    assert waits([node], (large, 50), (Need(1, 1), 5), (large, 50)) == [100, 0, 150]
    assert waits([node], (small, 50), (small, 50)) == [0, 50]


def test_a_job_that_is_stopping_is_not_waited_out():
    node = room("a", (4, math.inf))
    node.tenants = [node.tenants[0]._replace(leaving=True)]
    assert waits([node], (Need(4, 4), 10)) == [0]


def test_cpu_jobs_wait_for_cores():
    node = Room("a", 8, tenants=[Tenant(0, 0, NOW + 30, 6)], cpus_taken=6)
    assert waits([node], (Need(0, 0, cpus=4), 5), (Need(0, 0, cpus=20), 5)) == [30, 35]
    assert waits([node], (Need(0, 0, cpus=4), 5), (Need(0, 0, cpus=1), 5)) == [30, 30]
