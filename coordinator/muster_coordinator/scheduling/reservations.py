"""Room that is kept for a waiting job, and who may use it meanwhile (backfill).

The first job that does not fit reserves the nodes that are nearest to fitting it. A later job may
fill a gap there only if that cannot hold it up for ever: it will end, by the time limits, before
the room appears; or the room is still taken by a job that was running when the waiting one joined
the queue. Those jobs are finite, so every job's turn comes.
"""

import functools
import itertools
import math
from collections.abc import Iterable

from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.needs import ALL, Need, Waiting, count_matching
from muster_coordinator.scheduling.rooms import (
    Room,
    alike,
    fewest_gpus,
    free_gpus,
    gpus_given,
    has_room,
    host_asked,
    share_gaps,
)

# The job for which room is kept, by `_lane`.
Reserved = dict[tuple[str, bool], Waiting]


def reserve(job: Waiting, able: list[Room], reserved: Reserved) -> list[str]:
    """Nodes that would fit the job once the queue's own jobs had left them."""
    need = job.need
    unkept = [room for room in able if room.open and _lane(need, room) not in reserved]
    unkept.sort(key=lambda room: (-free_gpus(need, room), room.cpus_taken, room.name))
    hopeful: Iterable[Room] = (
        room
        for room in unkept
        if free_gpus(need, room) + sum(tenant.gpus for tenant in room.tenants)
        >= fewest_gpus(need, room)
    )
    if need.min_gpus == ALL:
        hopeful = alike(need, list(hopeful))
    nearest = list(itertools.islice(hopeful, need.min_nodes))
    kept = nearest if len(nearest) == need.min_nodes else []
    reserved.update({_lane(need, room): job for room in kept})
    return [room.name for room in kept]


def fits(job: Waiting, room: Room, reserved: Reserved, now: float) -> bool:
    return has_room(job.need, room) and may_pass(job, reserved, room, now)


def may_pass(job: Waiting, reserved: Reserved, room: Room, now: float) -> bool:
    if _promised_away(job, room):
        return False
    if any(other.id == job.id for other in room.promised):
        return True
    if _waits_for_host(job, reserved, room, now):
        return False
    ahead = reserved.get(_lane(job.need, room))
    if ahead is None:
        return True
    if not job.need.max_gpus:
        return False
    needed = fewest_gpus(ahead.need, room)
    joins = share_gaps(job.need, room) and not ahead.need.share_bytes  # and so takes no idle GPU
    takes = 0 if joins else job.need.max_gpus
    if takes != ALL and free_gpus(ahead.need, room) - takes >= needed:
        return True
    older = sum(tenant.gpus for tenant in room.tenants if tenant.since < ahead.queued_at)
    free, room_at = free_gpus(ahead.need, room), now
    for tenant in sorted(room.tenants, key=lambda tenant: tenant.ends_by):
        if free < needed:
            free, room_at = free + tenant.gpus, tenant.ends_by
    if free < needed:
        return True  # a fault or someone outside the queue is in its way, and waiting cures neither
    if room_at < math.inf:
        return now + job.time_limit_s <= room_at
    return count_matching(ahead.need, room.gpus) - older < needed


def kept_for(job: Waiting, reserved: Reserved, room: Room, now: float) -> Waiting:
    """The job that this one may not pass."""
    ahead = _promised_away(job, room) or _waits_for_host(job, reserved, room, now)
    return ahead or reserved[_lane(job.need, room)]


def _lane(need: Need, room: Room) -> tuple[str, bool]:
    """CPU jobs and GPU jobs do not take each other's room, so a node is kept for one of each."""
    return room.name, bool(need.max_gpus)


def _promised_away(job: Waiting, room: Room) -> Waiting | None:
    """The job for which this one must leave what preemption frees."""
    for other in room.promised:
        rival = _lane(other.need, room) == _lane(job.need, room) or any(
            job.need.host + other.need.host
        )
        if rival and other.id != job.id and (job.borrows or job.priority <= other.priority):
            return other
    return None


def _waits_for_host(job: Waiting, reserved: Reserved, room: Room, now: float) -> Waiting | None:
    """The job, of either lane, whose cores or memory this one would take."""
    for gpus in (True, False):
        ahead = reserved.get((room.name, gpus))
        if ahead and not _spares_host(job, ahead, room, now):
            return ahead
    return None


def _spares_host(job: Waiting, ahead: Waiting, room: Room, now: float) -> bool:
    """Gaps in cores and memory are filled as those in GPUs are."""
    ours = host_asked(job.need, room), gpus_given(job.need, room)
    its = host_asked(ahead.need, room), fewest_gpus(ahead.need, room)
    if room.host.may_pass(*ours, *its):
        return True
    then, room_at = room.host, now
    for tenant in sorted(room.tenants, key=lambda tenant: tenant.ends_by):
        if not then.holds(*its):
            then, room_at = then.plus(tenant.host), tenant.ends_by
    if room_at == math.inf:
        older = (tenant.host for tenant in room.tenants if tenant.since < ahead.queued_at)
        return functools.reduce(HostRoom.plus, older, room.host).may_pass(*ours, *its)
    return now + job.time_limit_s <= room_at or then.may_pass(*ours, *its)
