"""What kind of stall a job is in: proven, idle or busy."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from muster_coordinator.watch.waits import (
    Ranks,
    Wait,
    awaited,
    has_gone,
    is_blocked,
    is_fresh,
    on_cycles,
    pending,
    waits_of,
)
from muster_proto.watch_pb2 import Collective

# Proof needs waits that have lasted over more than two samples.
PROOF_S = 0.5
# Latecomers to a mismatch get this long to arrive, since they decide who is the minority.
LATECOMERS_S = 1.5

# These can finish on one rank before all others have entered.
_ROOTED = {"broadcast", "reduce", "gather", "scatter"}
_EQUAL_SIZES = {
    "all_reduce",
    "broadcast",
    "reduce",
    "_all_gather_base",
    "_reduce_scatter_base",
    "all_gather",
}


@dataclass(frozen=True)
class Stall:
    code: str
    culprits: set[int]
    # Of every waiting rank.
    waits: Mapping[int, list[Wait]]
    ranks: Ranks
    proven: bool = False
    # How long ranks have waited, and for how much of it nothing that could end the wait has moved.
    waited_s: float = 0
    idle_s: float = 0
    # In a mismatch, what each rank entered.
    entries: Mapping[int, Collective] = field(default_factory=dict)


def find_stall(
    ranks: Ranks, waited: Mapping[int, float], frozen: Mapping[int, float]
) -> Stall | None:
    """`waited` is how long each waiting rank has waited; `frozen`, since any rank progressed."""
    if not waited:
        return None
    waits = {rank: waits_of(ranks[rank], ranks, set(waited)) for rank in waited}
    settled = {rank for rank, seconds in waited.items() if seconds >= PROOF_S}
    return (
        _mismatch(ranks, waits, settled, waited)
        or _deserted(ranks, waits, settled)
        or _cycle(ranks, waits, settled)
        or _unproven(ranks, waits, waited, frozen)
    )


def signature(entry: Collective) -> tuple[str, int]:
    """What must be equal on all ranks."""
    sized = entry.op in _EQUAL_SIZES and not (entry.op == "all_gather" and entry.nccl)
    return entry.op, entry.bytes if sized else 0


def _mismatch(
    ranks: Ranks, waits: Mapping[int, list[Wait]], settled: set[int], waited: Mapping[int, float]
) -> Stall | None:
    places: dict[tuple[int, str], dict[int, Collective]] = defaultdict(dict)
    for number, rank in ranks.items():
        if number in waited and is_fresh(rank):
            for entry in rank.heartbeat.collectives:
                # A coalesced entry stands for several operations of any kind.
                if entry.group and not entry.p2p and "coalesced" not in entry.op:
                    places[entry.sequence, entry.group][number] = entry
    for (_, name), entries in sorted(places.items()):
        sides = defaultdict(set)
        for number, entry in entries.items():
            sides[signature(entry)].add(number)
        stuck = [number for number, entry in entries.items() if entry.pending]
        if len(sides) < 2 or not stuck or not set(entries) <= settled:
            continue
        members = {r for g in ranks[stuck[0]].heartbeat.groups if g.name == name for r in g.ranks}
        if members - set(entries) and min(waited[number] for number in entries) < LATECOMERS_S:
            continue
        largest, second, *_ = sorted(sides.values(), key=len, reverse=True)
        culprits = set(entries) - (largest if len(largest) > len(second) else set())
        return Stall("collective-mismatch", culprits, waits, ranks, True, entries=entries)
    return None


def _deserted(ranks: Ranks, waits: Mapping[int, list[Wait]], settled: set[int]) -> Stall | None:
    """A blocked rank waits for one that left without entering."""

    def deserters(number: int, wait: Wait) -> set[int]:
        gone = {r for r in wait.on if has_gone(ranks[r]) and ranks[r].HasField("heartbeat")}
        if wait.op == "init_process_group":
            return {r for r in gone if not ranks[r].heartbeat.joining}
        direct = wait.op in ("send", "recv") and len(ranks[number].heartbeat.call.peers) == 1
        if wait.entry is None and not direct:
            return set()
        # A rank that has gone cannot say for sure what it entered last. It may have done its
        # part in a rooted collective that now waits for someone else.
        return set() if wait.op in _ROOTED and gone != wait.on else gone

    culprits: set[int] = set()
    for number in settled:
        found = [deserters(number, wait) for wait in waits[number]]
        if all(found) and is_blocked(ranks[number]):
            culprits.update(*found)
    return Stall("rank-exited", culprits, waits, ranks, True) if culprits else None


def _cycle(ranks: Ranks, waits: Mapping[int, list[Wait]], settled: set[int]) -> Stall | None:
    """Blocked ranks, none of whose waits can end without another of them.

    Which of its pending collectives a rank is blocked on is unknown, so all must be hopeless.
    """

    def hopeless(wait: Wait, among: set[int]) -> bool:
        if wait.entry is None or not wait.on:
            return False
        return wait.on <= among if wait.op in _ROOTED else bool(wait.on & among)

    knot = {n for n in settled if is_blocked(ranks[n]) and not ranks[n].heartbeat.other_threads}
    while (kept := {n for n in knot if all(hopeless(w, knot) for w in waits[n])}) != knot:
        knot = kept
    return Stall("collective-cycle", on_cycles(waits, knot), waits, ranks, True) if knot else None


def _unproven(
    ranks: Ranks,
    waits: Mapping[int, list[Wait]],
    waited: Mapping[int, float],
    frozen: Mapping[int, float],
) -> Stall:
    """Follow the waits from the rank that has waited longest."""
    first = max(waited, key=lambda number: (waited[number], -number))
    involved = awaited(waits, {first}) | {first}
    absent = involved - set(waited)
    if not absent:
        # Those who arrived at the same collective share its fate.
        involved |= {n for n in waited if not awaited(waits, {n}) - set(waited)}
    live = {number for number in involved if not has_gone(ranks[number])}

    def quiet_for(number: int) -> float:
        spins = number in waited and ranks[number].heartbeat.nccl
        # A waiter's own work matters only where nobody is absent: it may be the transfer itself.
        ignored = spins or (number in waited and absent & live)
        return frozen[number] if ignored else min(frozen[number], ranks[number].idle_s)

    idle_s = min(waited[first], *map(quiet_for, live))
    if absent & live:
        code, culprits = "rank-stuck", absent & live
    elif absent:
        code, culprits = "rank-exited", absent
    elif cycle := on_cycles(waits, involved) or _opposite_orders(ranks, involved):
        code, culprits = "collective-cycle", cycle
    else:
        code, culprits = "collective-stalled", set()
    return Stall(code, culprits, waits, ranks, False, waited[first], idle_s)


def _opposite_orders(ranks: Ranks, involved: set[int]) -> set[int]:
    """Ranks that queued two groups' collectives in opposite orders, which deadlocks on a GPU."""
    orders = defaultdict(set)
    for number in involved:
        queue = [(e.group, e.sequence) for e in pending(ranks[number]) if e.nccl and not e.p2p]
        for later in queue[1:]:
            orders[queue[0], later].add(number)
    return {n for (a, b), numbers in orders.items() if (b, a) in orders for n in numbers}
