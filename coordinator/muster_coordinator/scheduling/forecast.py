"""When queued jobs start, if each takes its turn and every job uses up its time limit.

Jobs that end sooner, and gaps that a short job fills, bring a start forward. A new job that goes
ahead in the queue puts it back.
"""

import bisect
import math
from collections.abc import Iterable, Sequence

from muster_coordinator.scheduling.needs import ALL, Need, Waiting, matches
from muster_coordinator.scheduling.rooms import Room, Tenant, alike, capable, host_asked
from muster_proto.host_share import HostShare


def expected_starts(
    in_turn: Iterable[Waiting], rooms: Sequence[Room], now: float
) -> dict[str, float]:
    """Without the jobs that wait for one with no time limit, or for a node that is out of use."""
    rooms = [room for room in rooms if room.open]
    # For each node, and for its GPUs and its cores apart: when each becomes free, soonest first.
    free_at = {(room.name, gpus): _free_at(room, gpus, now) for room in rooms for gpus in (0, 1)}
    hosts = {room.name: _Host(room, now) for room in rooms}
    wants: dict[Need, list[tuple[list[float], int, _Host, HostShare]]] = {}
    starts = {}

    def ready_at(want: tuple[list[float], int, _Host, HostShare]) -> float:
        times, count, host, share = want
        return max(times[count - 1], host.free_at(share)) if any(share) else times[count - 1]

    for job in in_turn:
        need = job.need
        if need not in wants:
            able = alike(need, capable(need, rooms))
            every = ((free_at[r.name, bool(need.max_gpus)], _wanted(need, r), r) for r in able)
            wants[need] = [
                (times, count, hosts[room.name], _share(need, room, count))
                for times, count, room in every
                if 0 < count <= len(times)
            ]
        chosen = sorted(wants[need], key=ready_at)[: need.min_nodes]
        if len(chosen) < need.min_nodes:
            continue
        start = max(map(ready_at, chosen))
        for times, count, host, share in chosen:
            times[:] = sorted([start + job.time_limit_s] * count + times[count:])
            if not need.max_gpus:  # such jobs never pass each other
                times[:] = [max(at, start) for at in times]
            host.take(share, start + job.time_limit_s)
        if start < math.inf:
            starts[job.id] = start
    return starts


class _Host:
    """A node's cores and memory, and when each job gives its share back."""

    def __init__(self, room: Room, now: float) -> None:
        self._now, self._left = now, room.host
        self._held = sorted((_leaves_at(t, now), t.host) for t in room.tenants if any(t.host))

    def free_at(self, share: HostShare) -> float:
        at, left, held = self._now, self._left, iter(self._held)
        while at < math.inf and not left.holds(share, 0):
            at, freed = next(held, (math.inf, HostShare()))
            left = left.plus(freed)
        return at

    def take(self, share: HostShare, until: float) -> None:
        if any(share):
            self._left = self._left.less(share)
            bisect.insort(self._held, (until, share))


def _share(need: Need, room: Room, count: int) -> HostShare:
    return room.host.share(host_asked(need, room), count if need.max_gpus else 0)


def _leaves_at(tenant: Tenant, now: float) -> float:
    return now if tenant.leaving else max(tenant.ends_by, now)


def _free_at(room: Room, gpus: int, now: float) -> list[float]:
    """A GPU that is faulty, or that someone outside the queue uses, never becomes free."""
    held = [_leaves_at(t, now) for t in room.tenants for _ in range(t.gpus if gpus else t.cpus)]
    idle = len(room.idle) if gpus else room.cpus - room.cpus_taken
    return [now] * idle + sorted(held)[max(-idle, 0) :]


def _wanted(need: Need, room: Room) -> int:
    if not need.max_gpus:
        return min(need.cpus, room.cpus)
    return sum(matches(need, gpu) for gpu in room.gpus) if need.min_gpus == ALL else need.min_gpus
