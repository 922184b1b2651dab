"""When queued jobs start, if each takes its turn and every job uses up its time limit.

Jobs that end sooner, and gaps that a short job fills, bring a start forward. A new job that goes
ahead in the queue puts it back.
"""

import math
from collections.abc import Iterable, Sequence

from muster_coordinator.scheduling.scheduler import (
    ALL,
    Need,
    Room,
    Waiting,
    alike,
    capable,
    matches,
)


def expected_starts(
    in_turn: Iterable[Waiting], rooms: Sequence[Room], now: float
) -> dict[str, float]:
    """Without the jobs that wait for one with no time limit, or for a node that is out of use.

    Promised cores and memory are not foreseen, so a job that waits only for those is left out too.
    """
    rooms = [room for room in rooms if room.open]
    # For each node, and for its GPUs and its cores apart: when each becomes free, soonest first.
    free_at = {(room.name, gpus): _free_at(room, gpus, now) for room in rooms for gpus in (0, 1)}
    wants: dict[Need, list[tuple[list[float], int]]] = {}
    starts = {}
    for job in in_turn:
        need = job.need
        if need not in wants:
            able = alike(need, capable(need, rooms))
            every = ((free_at[r.name, bool(need.max_gpus)], _wanted(need, r)) for r in able)
            wants[need] = [(times, count) for times, count in every if 0 < count <= len(times)]
        chosen = sorted(wants[need], key=lambda want: want[0][want[1] - 1])[: need.min_nodes]
        if len(chosen) < need.min_nodes:
            continue
        start = max(times[count - 1] for times, count in chosen)
        for times, count in chosen:
            times[:] = sorted([start + job.time_limit_s] * count + times[count:])
        if start < math.inf and not (any(need.host) and start <= now):
            starts[job.id] = start
    return starts


def _free_at(room: Room, gpus: int, now: float) -> list[float]:
    """A GPU that is faulty, or that someone outside the queue uses, never becomes free."""
    held = [max(t.ends_by, now) for t in room.tenants for _ in range(t.gpus if gpus else t.cpus)]
    idle = len(room.idle) if gpus else room.cpus - room.cpus_taken
    return [now] * idle + sorted(held)[max(-idle, 0) :]


def _wanted(need: Need, room: Room) -> int:
    if not need.max_gpus:
        return min(need.cpus, room.cpus)
    return sum(matches(need, gpu) for gpu in room.gpus) if need.min_gpus == ALL else need.min_gpus
