"""Where all of a training's time went."""

import math

from muster_analysis.audit.measured import Measured
from muster_proto.audit_pb2 import Spent
from muster_proto.measures_pb2 import Pause, RankMeasures

MAX_PAUSES = 32
PAUSES = ("evaluation", "saving", "compiling", "peers", "other")


def steps_per_s(rank: RankMeasures) -> float | None:
    times = rank.times
    return times.steps / times.training_s if times.steps > 0 and times.training_s > 1e-9 else None


def timekeeper(job: Measured) -> RankMeasures | None:
    """While one rank saves or evaluates, the others know only that they wait."""
    timed = [rank for rank in job.training.values() if steps_per_s(rank)]
    return min(timed, key=_unexplained, default=None)


def account(job: Measured) -> list[Spent]:
    if (rank := timekeeper(job)) is None:
        return []
    times, pauses = rank.times, _pauses(rank)
    steps_s = max(times.training_s - sum(pause.seconds for pause in pauses), 0)
    parts = [
        _spent("start-up", times.startup),
        Spent(kind="steps", seconds=steps_s, count=times.steps),
        *pauses,
        _spent("ending", times.ending),
    ]
    attempt = job.attempt
    if attempt.launched_at and attempt.ended_at and not job.earlier:
        rest_s = attempt.ended_at - attempt.launched_at - sum(part.seconds for part in parts)
        parts += [Spent(kind="launcher", seconds=rest_s)] if rest_s > 0 else []
    return parts if all(0 <= part.seconds < math.inf for part in parts) else []


def _unexplained(rank: RankMeasures) -> tuple[int, int]:
    """In tenths of the training, so that noise does not choose between ranks that are alike."""
    waits = [p.seconds for p in rank.times.pauses if p.kind == "peers" or not p.at.file]
    own = [p.seconds for p in rank.times.pauses if p.kind in ("saving", "evaluation")]
    return round(10 * sum(waits) / rank.times.training_s), not own


def _pauses(rank: RankMeasures) -> list[Spent]:
    known = [pause for pause in rank.times.pauses[:MAX_PAUSES] if pause.kind in PAUSES]
    pauses = sorted((_spent(p.kind, p) for p in known), key=lambda pause: -pause.seconds)
    # A host that runs ahead of its GPU seems to pause wherever it waits for the queued steps.
    total_s = sum(pause.seconds for pause in pauses)
    excess_s = total_s + rank.times.steps * rank.mean.total_s - rank.times.training_s
    for pause in pauses if rank.on_gpu else ():
        if pause.kind in ("other", "peers") and excess_s > 0:
            cut_s = min(pause.seconds, excess_s)
            pause.seconds, excess_s = pause.seconds - cut_s, excess_s - cut_s
    return [pause for pause in pauses if pause.seconds > 0]


def _spent(kind: str, pause: Pause) -> Spent:
    return Spent(
        kind=kind,
        seconds=pause.seconds,
        count=pause.count or None,
        file=pause.at.file[-400:],
        line=pause.at.line,
    )
