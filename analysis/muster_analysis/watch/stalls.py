"""What kind of stall a job is in: proven, idle or busy."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from muster_analysis.watch import operations
from muster_analysis.watch.waits import (
    Groups,
    Ranks,
    Wait,
    awaited,
    group_of,
    has_gone,
    is_blocked,
    is_fresh,
    is_held,
    is_opaque,
    may_be_computing,
    on_cycles,
    pending,
    spins,
    waits_of,
    works_on_gpu,
)
from muster_proto.watch_pb2 import Collective

# Proof needs waits that have lasted over more than two samples.
PROOF_S = 0.5
# A mismatch rests on what was entered, and not on idleness, so two samples and heartbeats will do.
MISMATCH_S = 0.2
# Latecomers to a mismatch get this long to arrive, since they decide who is the minority.
LATECOMERS_S = 1.5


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
    # Ranks have entered different collectives, and need only stand a little longer to prove it.
    nearly_proven: bool = False


def find_stall(
    ranks: Ranks, waited: Mapping[int, float], frozen: Mapping[int, float]
) -> Stall | None:
    """`waited` is how long each waiting rank has waited; `frozen`, since any rank progressed."""
    if not waited:
        return None
    groups, waiting = Groups(ranks), set(waited)
    waits = {rank: waits_of(ranks[rank], ranks, waiting, groups) for rank in waited}
    settled = {rank for rank, seconds in waited.items() if seconds >= PROOF_S}
    heard_twice = {n for n, s in waited.items() if s >= MISMATCH_S and ranks[n].silent_s < s}
    in_time = _mismatch(ranks, waits, waiting, dict.fromkeys(waited, math.inf), groups)
    stall = (
        (in_time and _mismatch(ranks, waits, settled | heard_twice, waited, groups))
        or _deserted(ranks, waits, settled)
        or _cycle(ranks, waits, settled)
        or _unproven(ranks, waits, waited, frozen)
    )
    return replace(stall, nearly_proven=True) if in_time and not stall.proven else stall


def _mismatch(
    ranks: Ranks,
    waits: Mapping[int, list[Wait]],
    settled: set[int],
    waited: Mapping[int, float],
    groups: Groups,
) -> Stall | None:
    places: dict[tuple[int, str], dict[int, Collective]] = defaultdict(dict)
    for number, rank in ranks.items():
        if number in waited and is_fresh(rank):
            for entry in rank.heartbeat.collectives:
                if not entry.p2p and operations.kind_of(entry):
                    places[entry.sequence, entry.group][number] = entry
    for (_, name), entries in sorted(places.items()):
        sides = defaultdict(set)
        for number, signature in operations.signatures(entries).items():
            sides[signature].add(number)
        stuck = [number for number, entry in entries.items() if entry.pending]
        if len(sides) < 2 or not stuck or not set(entries) <= settled:
            continue
        group = group_of(ranks[stuck[0]], name)
        if group is None or not groups.can_prove(group) or not set(entries) <= set(group.ranks):
            continue
        if set(group.ranks) - set(entries) and min(waited[n] for n in entries) < LATECOMERS_S:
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
        return set() if operations.is_rooted(wait.op) and gone != wait.on else gone

    culprits: set[int] = set()
    for number in settled:
        found = [deserters(number, wait) for wait in waits[number]]
        if all(found) and is_held(ranks[number]):
            culprits.update(*found)
    return Stall("rank-exited", culprits, waits, ranks, True) if culprits else None


def _cycle(ranks: Ranks, waits: Mapping[int, list[Wait]], settled: set[int]) -> Stall | None:
    """Blocked ranks, none of whose waits can end without another of them.

    Which of its pending collectives a rank is blocked on is unknown, so all must be hopeless.
    """

    def hopeless(wait: Wait, among: set[int]) -> bool:
        if wait.entry is None or not wait.on:
            return False
        return wait.on <= among if operations.is_rooted(wait.op) else bool(wait.on & among)

    knot = {n for n in settled if is_blocked(ranks[n])}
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
    # Stacks alone can show that all have arrived when they stand in different calls of one name.
    unsure = all(not wait.on and not wait.entry for wait in waits[first])
    start = set(waited) if unsure else {first}
    involved = awaited(waits, start) | start
    absent = involved - set(waited)
    if not absent:
        # Those who arrived at the same collective share its fate.
        involved |= {n for n in waited if not awaited(waits, {n}) - set(waited)}
    own = [(number, wait) for number in involved & set(waited) for wait in waits[number]]
    outsiders = {number for number, wait in own if wait.outside}
    # A rank that has destroyed its groups can enter none of their collectives.
    left = {r for _, wait in own if wait.entry for r in wait.on if ranks[r].heartbeat.left}
    live = {number for number in involved if not has_gone(ranks[number])}
    expected = absent & live - left
    needed = {r for _, wait in own for r in wait.on}

    def activity_counts(number: int) -> bool:
        rank = ranks[number]
        if number not in waited:
            return number in expected
        if spins(rank):
            return not expected and number in needed and may_be_computing(rank)
        # A waiter's work matters where nobody is absent, since it may be the transfer itself.
        return not expected or rank.heartbeat.call.name == "backward"

    def quiet_for(number: int) -> float:
        if number in outsiders or is_opaque(ranks[number]) or works_on_gpu(ranks[number]):
            return 0
        quiet_s = ranks[number].idle_s if activity_counts(number) else math.inf
        if ranks[number].heartbeat.other_threads and number in needed and not expected:
            quiet_s = min(quiet_s, ranks[number].threads_idle_s)  # one may yet break the cycle
        return min(frozen[number], quiet_s)

    idle_s = min(waited[first], *map(quiet_for, live))
    if outsiders or expected:
        code, culprits = "rank-stuck", outsiders or expected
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
