"""What fits on a node: now, or ever.

The scheduler hands out counts, and preflight picks the GPUs. So a node prepares several GPU jobs at
once only if counts are all that matter to them, and no job ahead of them waits for that node.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from muster_coordinator.scheduling import host_room
from muster_coordinator.scheduling.host_room import NOTHING, HostRoom
from muster_coordinator.scheduling.needs import (
    ALL,
    Need,
    Waiting,
    count_matching,
    describe,
    matches,
)
from muster_coordinator.scheduling.packing import Card
from muster_proto import hardware_pb2 as hw
from muster_proto.host_share import HostShare, part_of_gpu
from muster_proto.util import quantities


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


def fewest_gpus(need: Need, room: Room) -> int:
    return max(count_matching(need, room.gpus), 1) if need.min_gpus == ALL else need.min_gpus


def free_gpus(need: Need, room: Room) -> int:
    whole = count_matching(need, room.unassigned if need.shares else room.idle)
    return whole + len(share_gaps(need, room)) if need.share_bytes else whole


def share_gaps(need: Need, room: Room) -> list[int]:
    """The spare memory of each shared GPU that the job could join."""
    cards = (card for card in room.shared if 0 < need.share_bytes <= card.spare_bytes)
    return [card.spare_bytes for card in cards if matches(need, card.gpu)]


def capable(need: Need, rooms: Iterable[Room]) -> list[Room]:
    """The nodes that could run the job if they were empty, healthy and up."""
    able = [room for room in rooms if count_matching(need, room.gpus) >= fewest_gpus(need, room)]
    if need.only or need.excluded:
        able = [
            r for r in able if r.name in (need.only or [r.name]) and r.name not in need.excluded
        ]
    return [room for room in able if room.host.could_hold(need.host)] if any(need.host) else able


def alike(need: Need, rooms: list[Room]) -> list[Room]:
    """Every node of a job must give the same number: the largest that enough of them have."""
    if need.min_gpus != ALL or not rooms:
        return rooms
    sizes = collections.Counter(fewest_gpus(need, room) for room in rooms)
    size = max(sizes, key=lambda size: (min(sizes[size], need.min_nodes), size))
    return [room for room in rooms if fewest_gpus(need, room) == size]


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
        most = max(count_matching(need, rooms[name].gpus) for name in need.only or rooms)
        have += f" (the most on one is {most}{'' if most else '; --gpus 0 needs none'})"
    return f"the job needs {describe(need)}, and {have}"


def host_asked(need: Need, room: Room) -> HostShare:
    if not need.share_bytes:
        return need.host
    return need.host.on_shared_gpu(room.host.per_gpu, part_of_gpu(need.share_bytes, room.gpus))


def has_room(need: Need, room: Room) -> bool:
    if need.max_gpus:
        enough = free_gpus(need, room) >= fewest_gpus(need, room)
    else:
        # Ranks may outnumber cores, but then the job has the node's CPU share to itself.
        enough = not room.cpus_taken or room.cpus_taken + need.cpus <= room.cpus
    return enough and room.open and room.host.holds(host_asked(need, room), fewest_gpus(need, room))


def gpus_given(need: Need, room: Room) -> int:
    most = math.inf if need.max_gpus == ALL else need.max_gpus
    return int(min(free_gpus(need, room), most, room.host.most_gpus(host_asked(need, room))))


def _takes_any(need: Need, room: Room) -> bool:
    """Whether it wants a fixed number of idle GPUs, and each of this node's is as good as any."""
    fixed = need.min_gpus == need.max_gpus != ALL
    whole = not (need.shares or need.share_bytes)
    return fixed and whole and count_matching(need, room.gpus) == len(room.gpus)


def can_prepare(need: Need, room: Room) -> bool:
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
