"""Which ranks wait in communication, and for whom."""

from collections.abc import Mapping
from dataclasses import dataclass

from muster_proto import watch_pb2
from muster_proto.watch_pb2 import Collective, RankObservation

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


def is_fresh(rank: RankObservation) -> bool:
    running = rank.state == watch_pb2.PROCESS_STATE_RUNNING
    return running and rank.HasField("heartbeat") and rank.silent_s < FRESH_S


def has_gone(rank: RankObservation) -> bool:
    """Exited, or killed by an exception and merely slow to exit."""
    return rank.state == watch_pb2.PROCESS_STATE_EXITED or rank.heartbeat.HasField("failure")


def pending(rank: RankObservation) -> list[Collective]:
    return [entry for entry in rank.heartbeat.collectives if entry.pending]


def is_waiting(rank: RankObservation) -> bool:
    beat = rank.heartbeat
    if has_gone(rank) or rank.state != watch_pb2.PROCESS_STATE_RUNNING:
        return False
    if not is_fresh(rank):
        # The sentinel is stuck reading NCCL's entries; /proc must say whether the rank is too.
        return beat.dumping and rank.main_quiet_s >= QUIET_S
    if not beat.still or beat.sleeping:
        return False
    if beat.call.communicates:
        return True
    entries = pending(rank)
    if not entries or beat.HasField("call"):
        return bool(entries)
    # An asynchronous collective is no wait while the rank has other things to do. On NCCL its
    # CPU proves nothing, since waiting spins.
    nccl = any(entry.nccl for entry in entries)
    return (rank.main_quiet_s if nccl else rank.idle_s) >= QUIET_S


def is_blocked(rank: RankObservation) -> bool:
    """Whether a waiting rank can do nothing at all until one of its waits ends."""
    beat = rank.heartbeat
    return is_fresh(rank) and beat.HasField("call") and (beat.nccl or rank.idle_s >= QUIET_S)


def entered(rank: RankObservation, group: str) -> int:
    return next((g.entered for g in rank.heartbeat.groups if g.name == group), 0)


def waits_of(rank: RankObservation, ranks: Ranks, waiting: set[int]) -> list[Wait]:
    beat = rank.heartbeat
    groups = {group.name: group for group in beat.groups}
    waits: list[Wait] = []
    seen = set()
    for entry in pending(rank):
        group = groups.get(entry.group)
        if (entry.group, entry.p2p) in seen:
            continue  # queued behind the first
        seen.add((entry.group, entry.p2p))
        others = {r for r in (group.ranks if group else ranks) if r != rank.rank and r in ranks}
        if group and not entry.p2p:
            absent = {r for r in others if entered(ranks[r], entry.group) < entry.sequence}
            # Gloo's count can include sends, so a member that does not wait may not have come.
            certain = bool(absent) or others <= waiting
            on = absent if certain else others - waiting
            waits.append(Wait(entry.op, frozenset(on), group.timeout_s, entry if certain else None))
        else:
            on = {r for r in others if r not in waiting or not _in_like_entry(ranks[r], entry)}
            waits.append(Wait(entry.op, frozenset(on), group.timeout_s if group else 0))
    if beat.call.name in UNRECORDED or not waits:
        peers = [r for r in beat.call.peers or ranks if r != rank.rank and r in ranks]
        on = {r for r in peers if r not in waiting or not _answers(ranks[r], rank)}
        waits.append(Wait(beat.call.name or "a collective", frozenset(on), beat.call.timeout_s))
    return waits


def _in_like_entry(other: RankObservation, entry: Collective) -> bool:
    """Whether the other rank may be in the same operation. An unread entry could be any."""
    unread = not entry.group or other.heartbeat.dumping
    return unread or any(e.group == entry.group and e.p2p for e in pending(other))


def _answers(other: RankObservation, rank: RankObservation) -> bool:
    """Whether the other rank stands in the call that this one needs."""
    mine, theirs = rank.heartbeat.call, other.heartbeat.call
    if mine.name in ("send", "recv"):
        opposite = {mine.name, theirs.name} == {"send", "recv"}
        return opposite and (not theirs.peers or rank.rank in theirs.peers)
    # Ranks that all wait for an isend or an irecv have no collective to have arrived at.
    return mine.name == theirs.name != "wait"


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
