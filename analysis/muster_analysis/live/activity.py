"""What each rank is doing: computing, loading, or waiting for whom."""

import math
from collections.abc import Iterable

from muster_analysis.findings import frames
from muster_analysis.watch import waits
from muster_analysis.watch.verdicts import stack_of
from muster_proto import live_pb2, watch_pb2
from muster_proto.live_pb2 import LiveRank, RankActivity
from muster_proto.util import text
from muster_proto.watch_pb2 import RankObservation

# A rank that steps is seen in no one place, so it counts as loading if that takes most of its time.
LOADING_SHARE = 0.5
# Shorter waits are part of every step.
STALL_S = 3.0

_WORDS = {
    live_pb2.RANK_ACTIVITY_COMPUTING: "computing",
    live_pb2.RANK_ACTIVITY_LOADING: "loading data",
    live_pb2.RANK_ACTIVITY_IDLE: "idle",
    live_pb2.RANK_ACTIVITY_STOPPED: "stopped",
    live_pb2.RANK_ACTIVITY_EXITED: "exited",
}


def of_ranks(seen: waits.Ranks) -> dict[int, LiveRank]:
    waiting = {number for number, rank in seen.items() if waits.is_waiting(rank, seen)}
    groups, ranks = waits.Groups(seen), {}
    for number in sorted(number for number in seen if number >= 0):
        rank, pace = seen[number], seen[number].heartbeat.pace
        live = ranks[number] = LiveRank(
            rank=number,
            activity=live_pb2.RANK_ACTIVITY_WAITING if number in waiting else _activity(rank),
            at=frames.user_frame(stack_of(rank)),
            step=pace.step or None,
            loss=pace.loss if pace.HasField("loss") and math.isfinite(pace.loss) else None,
            host_memory_bytes=rank.resident_bytes or None,
        )
        if number in waiting:
            wait = waits.waits_of(rank, seen, waiting, groups)[-1]
            live.collective, live.waits_for[:] = wait.op[:100], sorted(wait.on)
    return ranks


def _activity(rank: RankObservation) -> RankActivity.ValueType:
    beat = rank.heartbeat
    if waits.has_gone(rank):
        return live_pb2.RANK_ACTIVITY_EXITED
    if rank.state != watch_pb2.PROCESS_STATE_RUNNING or beat.interactive:
        return live_pb2.RANK_ACTIVITY_STOPPED
    if not rank.HasField("heartbeat"):
        return live_pb2.RANK_ACTIVITY_UNKNOWN
    if any(frame.file.endswith("utils/data/dataloader.py") for frame in stack_of(rank)):
        return live_pb2.RANK_ACTIVITY_LOADING
    if beat.pace.steps_per_s and not beat.pace.paused_s:
        loading = beat.pace.data_share > LOADING_SHARE
        return live_pb2.RANK_ACTIVITY_LOADING if loading else live_pb2.RANK_ACTIVITY_COMPUTING
    idle = rank.idle_s >= waits.QUIET_S and not waits.works_on_gpu(rank)
    return live_pb2.RANK_ACTIVITY_IDLE if idle else live_pb2.RANK_ACTIVITY_COMPUTING


def describe(rank: LiveRank) -> str:
    """Such as "waiting for rank 1 in all_reduce"."""
    if rank.activity != live_pb2.RANK_ACTIVITY_WAITING:
        return _WORDS.get(rank.activity, "starting, or unwatched")
    whom = f" for {text.numbered('rank', rank.waits_for)}" if rank.waits_for else ""
    return f"waiting{whom} in {rank.collective}"


def is_stalled(ranks: Iterable[LiveRank]) -> bool:
    waiting = (rank for rank in ranks if rank.activity == live_pb2.RANK_ACTIVITY_WAITING)
    return any(rank.still_s >= STALL_S for rank in waiting)
