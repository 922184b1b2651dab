"""When a job can be profiled, and when --profile does it."""

from collections.abc import Sequence
from typing import NamedTuple

from muster_proto import watch_pb2
from muster_proto.profile_pb2 import Profile
from muster_proto.util import text
from muster_proto.watch_pb2 import RankObservation

MAX_STEPS = 10_000
HUNG_S = 10.0
WARM_UP_STEPS = 5
# A job that has taken no step by then may never take one. If it does, it is profiled again.
STEPLESS_S = 8.0
RETRY_S = 30.0


class Try(NamedTuple):
    at: float
    # That the job had taken by then.
    steps: int


def why_hung(ranks: Sequence[RankObservation]) -> str:
    """Nothing, unless every rank is idle or waits in communication."""
    live = [rank for rank in ranks if rank.state != watch_pb2.PROCESS_STATE_EXITED]
    idle = [rank for rank in live if rank.idle_s >= HUNG_S]
    waiting = [rank for rank in live if rank.heartbeat.still and rank.heartbeat.collectives]
    if not idle or {rank.rank for rank in (*idle, *waiting)} != {rank.rank for rank in live}:
        return ""
    return f"nothing has moved for {text.duration(min(rank.idle_s for rank in idle))}"


def steps_of(ranks: Sequence[RankObservation]) -> int:
    return max((rank.heartbeat.steps for rank in ranks), default=0)


def is_due(
    ranks: Sequence[RankObservation],
    launched_at: float,
    last: Try | None,
    kept: Profile,
    now: float,
) -> bool:
    """`kept` is the job's latest profile, or an empty one."""
    steps = steps_of(ranks)
    if steps >= WARM_UP_STEPS:
        done = kept.for_job and (kept.steps or (last and last.steps))
        return not done and (last is None or not last.steps or now - last.at >= RETRY_S)
    loaded = bool(ranks) and all(r.heartbeat.torch not in ("", "importing") for r in ranks)
    waited = now - last.at >= RETRY_S if last else now - launched_at >= STEPLESS_S
    return not steps and loaded and waited and not kept.ranks
