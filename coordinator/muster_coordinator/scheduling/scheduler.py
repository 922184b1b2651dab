"""One pass over the queue: which jobs start where, and why the others wait.

Jobs are taken by priority, then by their owner's share (GPUs in use, then recent GPU time), then by
age. One that does not fit may reserve nodes; see `reservations`.
"""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from muster_coordinator.scheduling.needs import (
    ALL,
    Need,
    Waiting,
    describe,
)
from muster_coordinator.scheduling.reservations import Reserved, kept_for, may_pass, reserve
from muster_coordinator.scheduling.rooms import (
    Room,
    Tenant,
    alike,
    can_prepare,
    capable,
    fewest_gpus,
    free_gpus,
    gpus_given,
    has_room,
    host_asked,
    set_aside,
    share_gaps,
)
from muster_proto import specs
from muster_proto.job_pb2 import GpuRequest


class Gate(NamedTuple):
    """How many more of a sweep's jobs may start, and why the others wait."""

    places: int
    reason: str


class Start(NamedTuple):
    id: str
    nodes: list[str]
    granted: GpuRequest


# The lower, the better a node suits a need.
_Merit = tuple[float, int, int, int, str]


class Policy:
    """What a pass asks about limits and preemption. As it is, there are none."""

    promised: Container[str] = ()

    def vetted(self, in_turn: Iterable[Waiting]) -> Iterator[tuple[Waiting, str]]:
        """Each job, with the reason if room alone may not start it."""
        return ((job, "") for job in in_turn)

    def count(self, job: Waiting, nodes: Sequence[str], gpus_each: int = 0) -> None:
        """It starts on these nodes, or they are kept for it."""

    def make_room(self, job: Waiting, reserved: Reserved) -> str:
        """Its reason for waiting, if other jobs give way to it."""
        return ""


def most_starts(rooms: Collection[Room]) -> Callable[[Waiting], int]:
    """No more than so many jobs like this one can start, or preempt others, in one pass."""
    free = collections.Counter(len(room.unassigned) for room in rooms if room.open)
    cards = sum(len(room.shared) for room in rooms) + sum(free.elements())
    cores = sum(max(room.cpus, 1) for room in rooms)
    victims = collections.Counter(t.priority for r in rooms for t in r.tenants if t.preemptible)

    def most(job: Waiting) -> int:
        need, evictions = job.need, sum(n for p, n in victims.items() if p < job.priority)
        if need.share_bytes:
            return evictions + cards * specs.MAX_SHARERS
        if not need.max_gpus:
            return evictions + cores
        return evictions + sum(gpus // max(need.min_gpus, 1) * n for gpus, n in free.items())

    return most


def in_turn(
    queue: Iterable[Waiting], in_use: Mapping[str, int], usage: Mapping[str, float]
) -> Iterator[Waiting]:
    """`in_use` is read afresh after each job, so that starts count against their owner at once."""
    lines: dict[tuple[int, str], collections.deque[Waiting]] = collections.defaultdict(
        collections.deque
    )
    for job in sorted(queue, key=lambda job: job.order):
        lines[job.priority, job.owner].append(job)

    def key(line: tuple[int, str]) -> tuple[int, int, float, int, tuple[int, str]]:
        priority, owner = line
        return -priority, in_use.get(owner, 0), usage.get(owner, 0), lines[line][0].order, line

    heap = [key(line) for line in lines]
    heapq.heapify(heap)
    while heap:
        entry = heapq.heappop(heap)
        line, share = entry[-1], entry[:3]
        jobs = lines[line]
        # Age decides only between equal shares, so most of a line goes by without the heap.
        clearly_first = not heap or share < heap[0][:3]
        while jobs and in_use.get(line[1], 0) == share[1]:
            yield jobs.popleft()
            if not clearly_first:
                break
        if jobs:
            heapq.heappush(heap, key(line))


def schedule(
    queue: Iterable[Waiting],
    rooms: Sequence[Room],
    in_use: Mapping[str, int],
    usage: Mapping[str, float],
    now: float,
    gates: Mapping[str, Gate] | None = None,
    policy: Policy | None = None,
) -> tuple[list[Start], dict[str, str]]:
    """The starts, and each other job's reason for waiting. It fills `rooms` as it goes."""
    starts, reasons = [], {}
    in_use = collections.Counter(in_use)
    reserved: Reserved = {}
    # Room only shrinks during a pass, so a need that has failed stays failed, unless a shorter time
    # limit gets it into kept room. This holds the reason, and the limit that is worth trying below.
    failed: dict[Need, tuple[str, float]] = {}
    started: collections.Counter[str] = collections.Counter()
    policy, choices = policy or Policy(), _Choices(rooms)
    for job, barred in policy.vetted(in_turn(queue, in_use, usage)):
        # No room is kept for such a job, which could not use it.
        if gates and (gate := gates.get(job.sweep)) and started[job.sweep] >= gate.places:
            reasons[job.id] = gate.reason
            continue
        if barred:
            reasons[job.id] = barred
            continue
        known = failed.get(job.need)
        is_first = known is None
        if known is None or job.time_limit_s < known[1] or job.id in policy.promised:
            able = choices.capable(job.need)
            if start := _start(job, choices, reserved, now):
                starts.append(start)
                started[job.sweep] += 1
                in_use[job.owner] += max(start.granted.max, 1) * len(start.nodes)
                policy.count(job, start.nodes, start.granted.max)
                continue
            for room in able if job.need.max_gpus else ():
                room.takes_more = False  # or an endless stream could keep it preparing
            reason, kept = _why_waiting(job, choices, reserved, now)
            known = failed[job.need] = reason, job.time_limit_s if kept else -math.inf
        if making_room := policy.make_room(job, reserved):
            started[job.sweep] += 1
        elif is_first and not job.borrows:
            policy.count(job, reserve(job, able, reserved))
        reasons[job.id] = making_room or known[0]
    return starts, reasons


class _Choices:
    """The nodes that could take each need. One is looked at again only after a start on it."""

    def __init__(self, rooms: Sequence[Room]) -> None:
        self.capable = functools.cache(lambda need: capable(need, rooms))
        self._merits: dict[Need, dict[str, _Merit | None]] = collections.defaultdict(dict)

    def roomy(self, need: Need) -> list[Room]:
        """Those that have room, best first."""
        merits, able = self._merits[need], self.capable(need)
        merits.update({r.name: _merit(need, r) for r in able if r.name not in merits})
        roomy = (room for room in able if merits[room.name])
        return sorted(roomy, key=lambda room: merits[room.name] or ())

    def forget(self, room: Room) -> None:
        for merits in self._merits.values():
            merits.pop(room.name, None)


def _merit(need: Need, room: Room) -> _Merit | None:
    """The most that the job can use, then the tightest fit, which keeps whole nodes for large jobs.

    Before both, a share goes where it fills a gap best.
    """
    if not has_room(need, room):
        return None
    gap = min(share_gaps(need, room), default=math.inf)
    return gap, -gpus_given(need, room), len(room.idle), room.cpus_taken, room.name


def _start(job: Waiting, choices: _Choices, reserved: Reserved, now: float) -> Start | None:
    need = job.need
    fitting: Iterable[Room] = (
        room
        for room in choices.roomy(need)
        if can_prepare(need, room) and may_pass(job, reserved, room, now)
    )
    if need.min_gpus == ALL:
        fitting = alike(need, list(fitting))
    chosen = list(itertools.islice(fitting, need.max_nodes))
    if len(chosen) < need.min_nodes:
        return None
    count = min(gpus_given(need, room) for room in chosen)
    for room in chosen:
        room.cpus_taken += need.cpus
        host = room.host.share(host_asked(need, room), count)
        room.host = room.host.less(host)
        if count:
            set_aside(room, need, Tenant(0, now, now + job.time_limit_s, 0, host, job.id), count)
        choices.forget(room)
    fewest = count if len(chosen) > 1 or need.min_gpus == ALL else need.min_gpus
    return Start(job.id, sorted(room.name for room in chosen), GpuRequest(min=fewest, max=count))


def _why_waiting(
    job: Waiting, choices: _Choices, reserved: Reserved, now: float
) -> tuple[str, bool]:
    """The reason, and whether that is room being kept for another job."""
    need, able = job.need, choices.capable(job.need)
    if len(alike(need, able)) < need.min_nodes:
        return "waiting for a node to join", False
    if len([room for room in able if room.open]) < need.min_nodes:
        closed = [room.name for room in able if not room.open]
        return f"waiting for nodes that are down, drained or unfit: {', '.join(closed[:8])}", False
    roomy = choices.roomy(need)
    if len(alike(need, roomy)) < need.min_nodes:
        most = max((free_gpus(need, room) for room in able if room.open), default=0)
        free = (
            f"; the most free on a node is {most}" if need.max_gpus and not need.share_bytes else ""
        )
        if need.max_gpus and most >= max(need.min_gpus, 1):
            spare = (r for r in able if r.open and free_gpus(need, r) >= fewest_gpus(need, r))
            if short := [r.name for r in spare if not has_room(need, r)]:
                free = f"; {short[0]} has the GPUs, but too few cores or too little memory left"
        return f"waiting for {describe(need)}{free}", False
    for room in roomy:
        if not may_pass(job, reserved, room, now):
            ahead = kept_for(job, reserved, room, now)
            return f"waiting behind job {ahead.id}, for which room is being kept", True
    return "waiting for another job's preflight", False
