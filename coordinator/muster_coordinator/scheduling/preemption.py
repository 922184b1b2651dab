"""Which running jobs give way to one that waits: the fewest, and then the youngest.

A preemptible job gives way to a higher priority. One that runs beyond its owner's limit also gives
way to the same priority. A job that would itself be beyond its limit preempts nothing, so no two
jobs can take turns at stopping each other.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from muster_coordinator.scheduling import packing, reservations
from muster_coordinator.scheduling.host_room import HostRoom
from muster_coordinator.scheduling.needs import Waiting
from muster_coordinator.scheduling.reservations import Reserved
from muster_coordinator.scheduling.rooms import Room, Tenant, alike, capable

# Sets of jobs that are tried on one node. Every set of up to nine jobs is among them.
MAX_TRIES = 512


class Eviction(NamedTuple):
    # The job that waits.
    id: str
    nodes: list[str]
    victims: list[str]


def gives_way(tenant: Tenant, job: Waiting, borrowed: Container[str]) -> bool:
    same = tenant.priority == job.priority and tenant.id in borrowed
    return tenant.preemptible and not tenant.leaving and (tenant.priority < job.priority or same)


def plan(
    job: Waiting, rooms: Sequence[Room], reserved: Reserved, borrowed: Container[str], now: float
) -> Eviction | None:
    """None if stopping jobs would not let it start, or if it may be about to start anyway."""
    need = job.need
    able = alike(need, capable(need, rooms))
    candidates = {t.id: t for room in able for t in room.tenants if gives_way(t, job, borrowed)}
    spans = collections.Counter(tenant.id for room in able for tenant in room.tenants)

    def fits(room: Room, gone: set[str], wanting: Waiting = job) -> bool:
        return reservations.fits(wanting, without(room, gone), reserved, now)

    def cost(ids: set[str]) -> tuple[float, float]:
        """Of room on one node. A job on several makes room on each, and is stopped once."""
        jobs = sum(1 / min(spans[job_id], need.min_nodes) for job_id in ids)
        return jobs, sum(now - candidates[job_id].since for job_id in ids)

    def fewest(room: Room, gone: set[str]) -> set[str]:
        ids = [t.id for t in room.tenants if t.id in candidates and t.id not in gone]
        ids.sort(key=lambda job_id: -candidates[job_id].since)
        tries = 0
        for size in range(len(ids) + 1):
            sets = list(itertools.islice(itertools.combinations(ids, size), MAX_TRIES - tries))
            tries += len(sets)
            if enough := [set(some) for some in sets if fits(room, gone | set(some))]:
                return min(enough, key=cost)
        return set(ids)  # too many to try, so those that are not needed are spared below

    hopeful = [room for room in able if fits(room, set(candidates))] if candidates else []
    if len(hopeful) < need.min_nodes:
        return None
    chosen: list[Room] = []
    victims: set[str] = set()
    while len(chosen) < need.min_nodes:
        more, room = min(
            ((fewest(room, victims), room) for room in hopeful),
            key=lambda option: (cost(option[0]), option[1].preparing, option[1].name),
        )
        hopeful = [other for other in hopeful if other is not room]
        chosen.append(room)
        victims |= more
    for job_id in sorted(victims, key=lambda job_id: (candidates[job_id].since, job_id)):
        if all(fits(room, victims - {job_id}) for room in chosen):
            victims.remove(job_id)
    # Beside room that is kept for another, a range counts as its most. Nobody stops just for that.
    least = job._replace(need=need._replace(max_gpus=need.min_gpus or need.max_gpus))
    if any(all(fits(room, victims - {one}, least) for room in chosen) for one in victims):
        return None
    # Until a preflight has picked its GPUs, what is left of a node is not known.
    if not victims or (need.max_gpus and any(room.preparing for room in chosen)):
        return None
    return Eviction(job.id, sorted(room.name for room in chosen), sorted(victims))


def without(room: Room, gone: Container[str]) -> Room:
    """The node once these jobs, and those that are already stopping, have left it."""
    rest = [t for t in room.tenants if not (t.leaving or t.id in gone)]
    left = [t for t in room.tenants if t.leaving or t.id in gone]
    kept = {gpu.index for tenant in rest for gpu in tenant.cards}
    freed = list({g.index: g for t in left for g in t.cards if g.index not in kept}.values())
    # A job that has just ended still shows as a holder, until its worker has looked again.
    idle = room.unassigned if room.preparing else room.idle
    return dataclasses.replace(
        room,
        unassigned=[*room.unassigned, *freed],
        idle=[*idle, *freed],
        shared=packing.open_cards(
            (g, t.share_bytes) for t in rest if t.share_bytes for g in t.cards
        ),
        tenants=rest,
        cpus_taken=room.cpus_taken - sum(tenant.cpus for tenant in left),
        host=functools.reduce(HostRoom.plus, (tenant.host for tenant in left), room.host),
    )
