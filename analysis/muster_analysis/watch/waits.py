"""Which ranks wait in communication, and for whom."""

from collections.abc import Mapping
from dataclasses import dataclass

from muster_analysis.watch import operations
from muster_proto import watch_pb2
from muster_proto.watch_pb2 import Collective, Group, RankObservation

Ranks = Mapping[int, RankObservation]

# An older heartbeat says where a rank was, not where it is.
FRESH_S = 1.5
# How long a rank must show no activity before that means anything.
QUIET_S = 1.0

# The recorder misses these, so they are waits beside whatever it holds.
UNRECORDED = {"init_process_group", "new_group", "send", "recv", "monitored_barrier"}


@dataclass(frozen=True)
class Wait:
    op: str
    # Those who have not arrived. Empty if all have.
    on: frozenset[int]
    timeout_s: float
    # The recorder's entry, if that is what shows the wait. Only then is `on` certain.
    entry: Collective | None = None
    # For a process that is not known to be one of the job's ranks.
    outside: bool = False


def is_fresh(rank: RankObservation) -> bool:
    running = rank.state == watch_pb2.PROCESS_STATE_RUNNING
    return running and rank.HasField("heartbeat") and rank.silent_s < FRESH_S


def has_gone(rank: RankObservation) -> bool:
    """Exited, or killed by an exception and merely slow to exit."""
    return rank.state == watch_pb2.PROCESS_STATE_EXITED or rank.heartbeat.HasField("failure")


def pending(rank: RankObservation) -> list[Collective]:
    return [entry for entry in rank.heartbeat.collectives if entry.pending]


def spins(rank: RankObservation) -> bool:
    """Whether its CPU proves nothing, since on NCCL waiting takes all of a core."""
    entries = pending(rank)
    return any(entry.nccl for entry in entries) if entries else rank.heartbeat.nccl


def works_on_gpu(rank: RankObservation) -> bool:
    """Its host has entered collectives, and its GPU has other work to finish first."""
    entries = pending(rank)
    return is_fresh(rank) and bool(entries) and all(entry.queued for entry in entries)


def is_opaque(rank: RankObservation) -> bool:
    """Whether it stands in a call that may wait for something that Muster cannot see."""
    beat = rank.heartbeat
    # Such as for a store, or in a group that a library keeps to itself.
    unexplained = beat.call.name == "wait" and beat.call.communicates and not beat.exchanges
    if beat.call.name == "wait" and pending(rank):
        return False
    return is_fresh(rank) and (beat.call.opaque or (unexplained and beat.recorder))


def is_waiting(rank: RankObservation, ranks: Ranks) -> bool:
    beat = rank.heartbeat
    if has_gone(rank) or rank.state != watch_pb2.PROCESS_STATE_RUNNING:
        return False
    if not is_fresh(rank):
        # The sentinel is stuck reading NCCL's entries; /proc must say whether the rank is too.
        return beat.dumping and rank.main_quiet_s >= QUIET_S
    if not beat.still or beat.sleeping or is_opaque(rank) or works_on_gpu(rank):
        return False
    if pending(rank):
        # An asynchronous collective is no wait while the rank has other things to do.
        quiet_s = rank.main_quiet_s if spins(rank) else rank.idle_s
        return beat.HasField("call") or quiet_s >= QUIET_S
    if beat.call.name == "backward" and not beat.recorder:
        # Then a backward pass that does nothing is the only sign of DDP's wait.
        return beat.world_size > 1 and rank.idle_s >= QUIET_S
    return beat.call.communicates or bool(_behind_in_graphs(rank, ranks))


def is_held(rank: RankObservation) -> bool:
    """Whether a waiting rank stands in a call that can block, and does nothing else."""
    beat = rank.heartbeat
    return is_fresh(rank) and beat.HasField("call") and (spins(rank) or rank.idle_s >= QUIET_S)


def is_blocked(rank: RankObservation) -> bool:
    """Whether it can do nothing at all until one of its waits ends.

    On a GPU, .item() or a backward pass may just as well be waiting for the rank's own kernels.
    """
    sure = not spins(rank) or _is_synced(rank)
    return is_held(rank) and sure and not rank.heartbeat.other_threads


def may_be_computing(rank: RankObservation) -> bool:
    """Whether a waiting rank could be on its way to another collective all the same."""
    call, entries = rank.heartbeat.call, pending(rank)
    posted_early = bool(entries) and all(entry.p2p for entry in entries) and not _is_synced(rank)
    return call.name in ("", "backward") or posted_early


def _is_synced(rank: RankObservation) -> bool:
    call = rank.heartbeat.call
    return call.communicates or call.name == "_cuda_synchronize"


def group_of(rank: RankObservation, name: str) -> Group | None:
    for group in rank.heartbeat.groups:  # each rank asks it of every other, so no generator
        if group.name == name:
            return group
    return None


def _is_outside(group: Group, ranks: Ranks) -> bool:
    """Whether its members cannot be mapped to the job's ranks, each of which would have it too."""

    def disowns(rank: RankObservation) -> bool:
        if not rank.heartbeat.groups or not is_fresh(rank) or rank.heartbeat.left:
            return False  # it has not said
        theirs = group_of(rank, group.name)
        return theirs is None or theirs.outside

    return group.outside or any(r not in ranks or disowns(ranks[r]) for r in group.ranks)


def _is_numbered(group: Group, ranks: Ranks) -> bool:
    """Whether one number means one collective on all members."""
    views = (group_of(ranks[number], group.name) for number in group.ranks)
    return not any(view and view.unnumbered for view in views)


class Groups:
    """What all members together say of a group. Each is worked out once for a sample."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._known: dict[str, tuple[bool, bool]] = {}
        self._absent: dict[tuple[str, int, frozenset[int]], frozenset[int]] = {}

    def is_outside(self, group: Group) -> bool:
        return group.outside or self._facts(group)[0]

    def can_prove(self, group: Group) -> bool:
        return not self.is_outside(group) and self._facts(group)[1]

    def yet_to_enter(self, entry: Collective, members: frozenset[int]) -> frozenset[int]:
        if (key := (entry.group, entry.sequence, members)) not in self._absent:
            self._absent[key] = frozenset(
                r for r in members if _entered(self._ranks[r], entry.group) < entry.sequence
            )
        return self._absent[key]

    def _facts(self, group: Group) -> tuple[bool, bool]:
        if group.name not in self._known:
            outside = _is_outside(group, self._ranks)
            self._known[group.name] = outside, not outside and _is_numbered(group, self._ranks)
        return self._known[group.name]


def waits_of(rank: RankObservation, ranks: Ranks, waiting: set[int], groups: Groups) -> list[Wait]:
    call, entries = rank.heartbeat.call, pending(rank)
    waits = [_wait_in(entry, rank, ranks, waiting, groups) for entry in _foremost(rank)]
    if not entries and not call.communicates and (behind := _behind_in_graphs(rank, ranks)):
        return [Wait("a replayed CUDA graph", frozenset(behind), 0)]
    if call.name == "wait":
        unrecorded = rank.heartbeat.exchanges
    else:
        elsewhere = call.group and all(e.group.partition("/")[0] != call.group for e in entries)
        unrecorded = call.name in UNRECORDED or bool(elsewhere)
    if unrecorded or not waits:
        peers = [r for r in call.peers or ranks if r != rank.rank and r in ranks]
        on = {r for r in peers if r not in waiting or not _answers(ranks[r], rank)}
        if call.outside and call.name != "wait":
            on = set()  # those numbers are not the job's
        op = call.name or "a collective"
        waits.append(Wait(op, frozenset(on), call.timeout_s, outside=call.outside))
    return waits


def _foremost(rank: RankObservation) -> list[Collective]:
    """A group's collectives queue behind the first, and so do its exchanges with one peer."""
    first: dict[object, Collective] = {}
    for entry in pending(rank):
        first.setdefault((entry.group, entry.p2p, *entry.peers), entry)
    return list(first.values())


def _wait_in(
    entry: Collective, rank: RankObservation, ranks: Ranks, waiting: set[int], groups: Groups
) -> Wait:
    group = group_of(rank, entry.group)
    if group and groups.is_outside(group):
        return Wait(entry.op, frozenset(), group.timeout_s, outside=True)
    members = frozenset(ranks.keys() & (entry.peers or (group.ranks if group else ranks)))
    others = members - {rank.rank}
    if group and not entry.p2p and groups.can_prove(group) and not operations.is_unknown(entry):
        if absent := others & groups.yet_to_enter(entry, members):
            return Wait(entry.op, absent, group.timeout_s, entry)
        unsure = others - waiting
        if not entry.nccl:
            # Gloo's count can include sends, so a member with no entry to show may not have come.
            unsure |= {r for r in others if not _shows(ranks[r], entry)}
        return Wait(entry.op, unsure, group.timeout_s, None if unsure else entry)
    on = {r for r in others if r not in waiting or not _meets(ranks[r], entry, rank.rank)}
    return Wait(entry.op, frozenset(on), group.timeout_s if group else 0)


def _entered(rank: RankObservation, name: str) -> int:
    group = group_of(rank, name)
    return group.entered if group else 0


def _shows(rank: RankObservation, entry: Collective) -> bool:
    return any(own.group == entry.group for own in rank.heartbeat.collectives)


def _behind_in_graphs(rank: RankObservation, ranks: Ranks) -> set[int]:
    """Those who have not replayed a graph with a collective as often as this rank, which syncs."""
    return {
        number
        for group in (rank.heartbeat.groups if rank.heartbeat.HasField("call") else ())
        if group.graph_replays and not group.outside
        for number in group.ranks
        if number in ranks
        and (theirs := group_of(ranks[number], group.name))
        and theirs.graph_replays < group.graph_replays
    }


def _meets(other: RankObservation, entry: Collective, owner: int) -> bool:
    """Whether the other rank may be in the same operation. An unread entry could be any."""

    def matches(theirs: Collective) -> bool:
        same_way = theirs.op == entry.op and entry.op in ("send", "recv")
        with_owner = not theirs.peers or owner in theirs.peers
        alike = (theirs.group, theirs.p2p) == (entry.group, entry.p2p)
        return alike and with_owner and not same_way

    return not entry.group or other.heartbeat.dumping or any(map(matches, _foremost(other)))


def _answers(other: RankObservation, rank: RankObservation) -> bool:
    """Whether the other rank stands in the call that this one needs."""
    mine, theirs = rank.heartbeat.call, other.heartbeat.call
    if mine.name in ("send", "recv"):
        opposite = {mine.name, theirs.name} == {"send", "recv"}
        return opposite and (not theirs.peers or rank.rank in theirs.peers)
    # Ranks that all wait for an isend or an irecv have no collective to have arrived at.
    same_group = mine.group == theirs.group and mine.peers == theirs.peers
    return same_group and mine.name == theirs.name != "wait"


def awaited(waits: Mapping[int, list[Wait]], start: set[int]) -> set[int]:
    """Every rank that these ranks wait for, directly or through others."""
    found: set[int] = set()
    frontier = set(start)
    while frontier:
        frontier = {r for rank in frontier for w in waits.get(rank, ()) for r in w.on} - found
        found |= frontier
    return found


def on_cycles(waits: Mapping[int, list[Wait]], among: set[int]) -> set[int]:
    """Those left after taking away every rank that waits for none, or that none waits for."""
    while True:
        edges = {rank: {r for w in waits[rank] for r in w.on} & among for rank in among}
        wanted = set().union(*edges.values())
        kept = {rank for rank in among if edges[rank] and rank in wanted}
        if kept == among:
            return kept
        among = kept
