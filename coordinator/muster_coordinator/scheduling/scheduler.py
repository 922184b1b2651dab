"""Which queued jobs start where, and why the others wait.

Jobs are taken by priority, then by their owner's share (GPUs in use, then recent GPU time), then by
age. The first job that does not fit reserves the nodes that are nearest to fitting it. A later job
may fill a gap there only if that cannot hold it up for ever: it will end, by the time limits,
before the room appears; or the room is still taken by a job that was running when the waiting one
joined the queue. Those jobs are finite, so every job's turn comes.

The scheduler hands out counts, and preflight picks the GPUs. So a node prepares several GPU jobs at
once only if counts are all that matter to them, and no job ahead of them waits for that node.
"""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from muster_coordinator.scheduling import host_room
from muster_coordinator.scheduling.host_room import NOTHING, HostRoom
from muster_coordinator.scheduling.packing import Card
from muster_proto import hardware_pb2 as hw
from muster_proto import specs
from muster_proto.host_share import HostShare, asked_by, part_of_gpu
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.util import quantities, text

ALL = -1


class Need(NamedTuple):
    """All that placement cares about. Many jobs have the same one, and share an answer."""

    # On each node. ALL is every matching GPU that the node has.
    min_gpus: int
    max_gpus: int
    min_nodes: int = 1
    max_nodes: int = 1
    # For a job with no GPU.
    cpus: int = 0
    model: str = ""
    memory_bytes: int = 0
    shares: bool = False
    only: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    # What --cpus and --memory ask for.
    host: HostShare = NOTHING
    # Of one GPU that it shares, with its contexts.
    share_bytes: int = 0


class Waiting(NamedTuple):
    id: str
    owner: str
    priority: int
    # Its place in the order of submission.
    order: int
    queued_at: float
    need: Need
    time_limit_s: float = math.inf
    sweep: str = ""
    preemptible: bool = False
    may_preempt: bool = True
    # It would run beyond its owner's limit.
    borrows: bool = False


class Gate(NamedTuple):
    """How many more of a sweep's jobs may start, and why the others wait."""

    places: int
    reason: str


class Tenant(NamedTuple):
    """A job on a node."""

    # A shared GPU counts for the job that may stay on it longest.
    gpus: int
    since: float
    ends_by: float
    cpus: int = 0
    host: HostShare = NOTHING
    id: str = ""
    priority: int = 0
    preemptible: bool = False
    # It has been told to stop.
    leaving: bool = False
    # Those of its GPUs that another job could use.
    cards: Sequence[hw.Gpu] = ()
    share_bytes: int = 0


@dataclass
class Room:
    """A node as the scheduler sees it."""

    name: str
    cpus: int
    # Every GPU; those that are healthy and given to no job; and of those, the ones nobody uses.
    gpus: Sequence[hw.Gpu] = ()
    unassigned: Sequence[hw.Gpu] = ()
    idle: Sequence[hw.Gpu] = ()
    tenants: list[Tenant] = field(default_factory=list)
    cpus_taken: int = 0
    # Up, fit and not drained.
    open: bool = True
    # Which GPUs are free is about to change: a preflight picks some, or an attempt leaves them.
    preparing: bool = False
    # The count of those that will be free is right all the same, and the worker can take more.
    takes_more: bool = False
    host: HostRoom = field(default_factory=HostRoom)
    shared: Sequence[Card] = ()
    # The jobs for which others were preempted here.
    promised: tuple[Waiting, ...] = ()


class Start(NamedTuple):
    id: str
    nodes: list[str]
    granted: GpuRequest


# The job for which room is kept, by `_lane`.
Reserved = dict[tuple[str, bool], Waiting]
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


def need_of(spec: JobSpec, excluded: Iterable[str], cluster_has_gpus: bool) -> Need:
    request = spec.gpus
    if request.kind == GpuRequest.KIND_ALL:
        gpus = ALL, ALL
    elif request.kind == GpuRequest.KIND_DEFAULT:
        wants = cluster_has_gpus or spec.gpu_model or spec.gpu_memory_bytes
        gpus = (request.min, request.max or (ALL if spec.rank_per_cpu else 1)) if wants else (0, 0)
    else:
        gpus = request.min, request.max
    need = Need(
        *gpus,
        min_nodes=max(spec.min_nodes, 1),
        max_nodes=max(spec.max_nodes, spec.min_nodes, 1),
        cpus=0 if gpus[1] else spec.cpus or spec.ranks_per_node or 1,
        model=spec.gpu_model.lower(),
        memory_bytes=spec.gpu_memory_bytes,
        shares=spec.share_gpus,
        only=frozenset(spec.node_names),
        excluded=frozenset(excluded),
        host=asked_by(spec),
        share_bytes=specs.share_bytes(spec),
    )
    return _shared(need)


@functools.lru_cache(maxsize=256)
def _shared(need: Need) -> Need:
    """One object for equal needs, which a long queue then compares at a glance."""
    return need


def matches(need: Need, gpu: hw.Gpu) -> bool:
    # A "24 GB" card reports a little less than 24 GiB.
    large = gpu.memory_bytes >= max(0.9 * need.memory_bytes, need.share_bytes)
    return large and need.model in gpu.model.lower()


def _count(need: Need, gpus: Sequence[hw.Gpu]) -> int:
    choosy = need.model or need.memory_bytes or need.share_bytes
    return sum(matches(need, gpu) for gpu in gpus) if choosy else len(gpus)


def _fewest(need: Need, room: Room) -> int:
    return max(_count(need, room.gpus), 1) if need.min_gpus == ALL else need.min_gpus


def _free(need: Need, room: Room) -> int:
    whole = _count(need, room.unassigned if need.shares else room.idle)
    return whole + len(_gaps(need, room)) if need.share_bytes else whole


def _gaps(need: Need, room: Room) -> list[int]:
    """The spare memory of each shared GPU that the job could join."""
    cards = (card for card in room.shared if 0 < need.share_bytes <= card.spare_bytes)
    return [card.spare_bytes for card in cards if matches(need, card.gpu)]


def capable(need: Need, rooms: Iterable[Room]) -> list[Room]:
    """The nodes that could run the job if they were empty, healthy and up."""
    able = [room for room in rooms if _count(need, room.gpus) >= _fewest(need, room)]
    if need.only or need.excluded:
        able = [
            r for r in able if r.name in (need.only or [r.name]) and r.name not in need.excluded
        ]
    return [room for room in able if room.host.could_hold(need.host)] if any(need.host) else able


def alike(need: Need, rooms: list[Room]) -> list[Room]:
    """Every node of a job must give the same number: the largest that enough of them have."""
    if need.min_gpus != ALL or not rooms:
        return rooms
    sizes = collections.Counter(_fewest(need, room) for room in rooms)
    size = max(sizes, key=lambda size: (min(sizes[size], need.min_nodes), size))
    return [room for room in rooms if _fewest(need, room) == size]


def why_never(need: Need, rooms: Mapping[str, Room]) -> str | None:
    """Nothing can be said of a cluster that no node has joined yet."""
    if not rooms:
        return None
    if unknown := sorted(need.only - set(rooms)):
        return f"there is no node {unknown[0]}"
    if (able := len(alike(need, capable(need, rooms.values())))) >= need.min_nodes:
        return None
    have = {0: "no node qualifies", 1: "only one node qualifies"}.get(able, f"only {able} qualify")
    if need.excluded:
        have += f" after skipping {', '.join(sorted(need.excluded))}"
    elif not able and not any(rooms[n].host.could_hold(need.host) for n in need.only or rooms):
        largest = HostShare(*map(max, NOTHING, *(rooms[n].host.whole for n in need.only or rooms)))
        have += f" (none has more than {host_room.describe(largest)})"
    elif not able and need.share_bytes:
        sizes = [gpu.memory_bytes for name in need.only or rooms for gpu in rooms[name].gpus]
        have += f" (the largest GPU has {quantities.size(max(sizes))})" if sizes else ""
    elif not able and need.max_gpus:
        most = max(_count(need, rooms[name].gpus) for name in need.only or rooms)
        have += f" (the most on one is {most}{'' if most else '; --gpus 0 needs none'})"
    return f"the job needs {describe(need)}, and {have}"


def describe(need: Need) -> str:
    gpus = "all GPUs" if need.min_gpus == ALL else text.counted(need.min_gpus, "GPU")
    wanted = gpus if need.max_gpus else text.counted(need.cpus, "core")
    if need.share_bytes:
        wanted = f"{quantities.size(need.share_bytes)}, contexts included, of a GPU"
    wanted += f" matching '{need.model}'" if need.model else ""
    wanted += f" with {need.memory_bytes / 2**30:.0f} GiB" if need.memory_bytes else ""
    host = need.host if need.max_gpus else need.host._replace(cpus=0)
    wanted += f" plus {host_room.describe(host)}" if any(host) else ""
    wanted += f" on each of {need.min_nodes} nodes" if need.min_nodes > 1 else ""
    return wanted + (f" on {' or '.join(sorted(need.only))}" if need.only else "")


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
            policy.count(job, _reserve(job, able, reserved))
        reasons[job.id] = making_room or known[0]
    return starts, reasons


def fits(job: Waiting, room: Room, reserved: Reserved, now: float) -> bool:
    return _has_room(job.need, room) and _may_pass(job, reserved, room, now)


def _lane(need: Need, room: Room) -> tuple[str, bool]:
    """CPU jobs and GPU jobs do not take each other's room, so a node is kept for one of each."""
    return room.name, bool(need.max_gpus)


def host_asked(need: Need, room: Room) -> HostShare:
    if not need.share_bytes:
        return need.host
    return need.host.on_shared_gpu(room.host.per_gpu, part_of_gpu(need.share_bytes, room.gpus))


def _has_room(need: Need, room: Room) -> bool:
    if need.max_gpus:
        enough = _free(need, room) >= _fewest(need, room)
    else:
        # Ranks may outnumber cores, but then the job has the node's CPU share to itself.
        enough = not room.cpus_taken or room.cpus_taken + need.cpus <= room.cpus
    return enough and room.open and room.host.holds(host_asked(need, room), _fewest(need, room))


def _given(need: Need, room: Room) -> int:
    most = math.inf if need.max_gpus == ALL else need.max_gpus
    return int(min(_free(need, room), most, room.host.most_gpus(host_asked(need, room))))


def _waits_for_host(job: Waiting, reserved: Reserved, room: Room, now: float) -> Waiting | None:
    """The job, of either lane, whose cores or memory this one would take."""
    for gpus in (True, False):
        ahead = reserved.get((room.name, gpus))
        if ahead and not _spares_host(job, ahead, room, now):
            return ahead
    return None


def _spares_host(job: Waiting, ahead: Waiting, room: Room, now: float) -> bool:
    """Gaps in cores and memory are filled as those in GPUs are."""
    ours = host_asked(job.need, room), _given(job.need, room)
    its = host_asked(ahead.need, room), _fewest(ahead.need, room)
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


def _promised_away(job: Waiting, room: Room) -> Waiting | None:
    """The job for which this one must leave what preemption frees."""
    for other in room.promised:
        rival = _lane(other.need, room) == _lane(job.need, room) or any(
            job.need.host + other.need.host
        )
        if rival and other.id != job.id and (job.borrows or job.priority <= other.priority):
            return other
    return None


def _may_pass(job: Waiting, reserved: Reserved, room: Room, now: float) -> bool:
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
    needed = _fewest(ahead.need, room)
    joins = _gaps(job.need, room) and not ahead.need.share_bytes  # and so takes no idle GPU
    takes = 0 if joins else job.need.max_gpus
    if takes != ALL and _free(ahead.need, room) - takes >= needed:
        return True
    older = sum(tenant.gpus for tenant in room.tenants if tenant.since < ahead.queued_at)
    free, room_at = _free(ahead.need, room), now
    for tenant in sorted(room.tenants, key=lambda tenant: tenant.ends_by):
        if free < needed:
            free, room_at = free + tenant.gpus, tenant.ends_by
    if free < needed:
        return True  # a fault or someone outside the queue is in its way, and waiting cures neither
    if room_at < math.inf:
        return now + job.time_limit_s <= room_at
    return _count(ahead.need, room.gpus) - older < needed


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
    if not _has_room(need, room):
        return None
    gap = min(_gaps(need, room), default=math.inf)
    return gap, -_given(need, room), len(room.idle), room.cpus_taken, room.name


def _takes_any(need: Need, room: Room) -> bool:
    """Whether it wants a fixed number of idle GPUs, and each of this node's is as good as any."""
    fixed = need.min_gpus == need.max_gpus != ALL
    whole = not (need.shares or need.share_bytes)
    return fixed and whole and _count(need, room.gpus) == len(room.gpus)


def _can_prepare(need: Need, room: Room) -> bool:
    return not (need.max_gpus and room.preparing) or (room.takes_more and _takes_any(need, room))


def set_aside(room: Room, need: Need, tenant: Tenant, count: int) -> None:
    """Add a job whose preflight has yet to pick `count` GPUs. Any idle ones stand in for them."""
    room.preparing = True
    room.takes_more &= _takes_any(need, room)
    if room.takes_more:
        cards, room.idle = room.idle[:count], room.idle[count:]
        taken = {gpu.index for gpu in cards}
        room.unassigned = [gpu for gpu in room.unassigned if gpu.index not in taken]
        tenant = tenant._replace(gpus=tenant.gpus + len(cards), cards=[*tenant.cards, *cards])
    room.tenants = [*room.tenants, tenant]


def _start(job: Waiting, choices: _Choices, reserved: Reserved, now: float) -> Start | None:
    need = job.need
    fitting: Iterable[Room] = (
        room
        for room in choices.roomy(need)
        if _can_prepare(need, room) and _may_pass(job, reserved, room, now)
    )
    if need.min_gpus == ALL:
        fitting = alike(need, list(fitting))
    chosen = list(itertools.islice(fitting, need.max_nodes))
    if len(chosen) < need.min_nodes:
        return None
    count = min(_given(need, room) for room in chosen)
    for room in chosen:
        room.cpus_taken += need.cpus
        host = room.host.share(host_asked(need, room), count)
        room.host = room.host.less(host)
        if count:
            set_aside(room, need, Tenant(0, now, now + job.time_limit_s, 0, host, job.id), count)
        choices.forget(room)
    fewest = count if len(chosen) > 1 or need.min_gpus == ALL else need.min_gpus
    return Start(job.id, sorted(room.name for room in chosen), GpuRequest(min=fewest, max=count))


def _reserve(job: Waiting, able: list[Room], reserved: Reserved) -> list[str]:
    """Nodes that would fit the job once the queue's own jobs had left them."""
    need = job.need
    hopeful = [
        room
        for room in able
        if room.open
        and _lane(need, room) not in reserved
        and _free(need, room) + sum(tenant.gpus for tenant in room.tenants) >= _fewest(need, room)
    ]
    hopeful = alike(need, hopeful)
    hopeful.sort(key=lambda room: (-_free(need, room), room.cpus_taken, room.name))
    kept = hopeful[: need.min_nodes] if len(hopeful) >= need.min_nodes else []
    reserved.update({_lane(need, room): job for room in kept})
    return [room.name for room in kept]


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
        most = max((_free(need, room) for room in able if room.open), default=0)
        free = (
            f"; the most free on a node is {most}" if need.max_gpus and not need.share_bytes else ""
        )
        if need.max_gpus and most >= max(need.min_gpus, 1):
            spare = (r for r in able if r.open and _free(need, r) >= _fewest(need, r))
            if short := [r.name for r in spare if not _has_room(need, r)]:
                free = f"; {short[0]} has the GPUs, but too few cores or too little memory left"
        return f"waiting for {describe(need)}{free}", False
    for room in roomy:
        if not _may_pass(job, reserved, room, now):
            ahead = _promised_away(job, room) or _waits_for_host(job, reserved, room, now)
            ahead = ahead or reserved[_lane(need, room)]
            return f"waiting behind job {ahead.id}, for which room is being kept", True
    return "waiting for another job's preflight", False
