"""How long a job waited, and how long it ran."""

from collections.abc import Sequence
from typing import NamedTuple

from muster_proto import specs
from muster_proto.job_pb2 import Attempt, JobInfo


class Times(NamedTuple):
    # In the queue and in preflight, before each attempt.
    waited_s: float
    # None if no rank was ever launched.
    ran_s: float | None


def total_s(job: JobInfo, now: float) -> float | None:
    """Only a report's contract keys are sure to be there, and its times are not among them."""
    if not job.submitted_at or (specs.has_ended(job) and not job.ended_at):
        return None
    return max((job.ended_at or now) - job.submitted_at, 0)


def times_of(job: JobInfo, now: float, attempts: Sequence[Attempt] = ()) -> Times | None:
    """None if they are not known. A job from an earlier release has them only in its attempts."""
    if (total := total_s(job, now)) is None:
        return None
    end = job.ended_at or now
    if job.started_at:
        runs = [job.ran_s, end - (job.running_since or end)]
    else:
        runs = [(one.ended_at or end) - one.launched_at for one in attempts if one.launched_at]
    if not runs:
        return None if job.place else Times(total, None)
    ran_s = min(max(sum(runs), 0), total)
    return Times(total - ran_s, ran_s)
