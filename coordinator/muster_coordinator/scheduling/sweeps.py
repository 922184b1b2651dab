"""How a sweep stands, and whether its remaining jobs are worth starting."""

import collections
import re
from collections.abc import Sequence

from muster_analysis.findings import ERROR, cause_first, finding
from muster_proto import job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobInfo, JobState
from muster_proto.state_pb2 import Job

# This many crashes in one way hold the rest.
FIRST = 5

_GOING = (job_pb2.JOB_STATE_PREFLIGHT, job_pb2.JOB_STATE_RUNNING)


def summary(sweep: JobInfo, members: Sequence[JobInfo]) -> JobInfo:
    """The sweep as if it were one job, which succeeds if all of its jobs do."""
    info = JobInfo(simulated=any(member.simulated for member in members))
    info.MergeFrom(sweep)
    states = collections.Counter(member.state for member in members)
    info.counts.update({word(JobState, state): count for state, count in states.items()})
    if starts := [member.started_at for member in members if member.started_at]:
        info.started_at = min(starts)
    if all(map(specs.has_ended, members)):
        bad = [member for member in members if member.state != job_pb2.JOB_STATE_SUCCEEDED]
        bad.sort(key=lambda member: member.state == job_pb2.JOB_STATE_CANCELLED)
        info.state = bad[0].state if bad else job_pb2.JOB_STATE_SUCCEEDED
        info.cause = bad[0].cause if bad else ""
        info.ended_at = max((member.ended_at for member in members), default=info.submitted_at)
        if starts:
            info.ran_s = info.ended_at - info.started_at
    elif any(state in states for state in _GOING):
        info.state = job_pb2.JOB_STATE_RUNNING
        if starts:
            info.running_since = info.started_at
    else:
        info.state = job_pb2.JOB_STATE_QUEUED
    return info


def first_failures(members: Sequence[JobInfo]) -> list[str]:
    """The ids of the first jobs, if they have all failed and no later one has succeeded."""
    tried = [member for member in members if member.state != job_pb2.JOB_STATE_CANCELLED]
    failed = [member.id for member in tried[:FIRST] if member.state == job_pb2.JOB_STATE_FAILED]
    works = any(member.state == job_pb2.JOB_STATE_SUCCEEDED for member in members)
    return failed if len(failed) == FIRST and not works else []


def common_crash(sweep_id: str, failed: Sequence[Job]) -> Finding | None:
    causes = [next(iter(cause_first(job.findings)), Finding()) for job in failed]
    if len({_likeness(job, cause) for job, cause in zip(failed, causes, strict=True)}) != 1:
        return None
    first = failed[0].info.id
    return finding(
        "sweep-held",
        ERROR,
        f"the first {FIRST} jobs all crashed in the same way, so the others are held. "
        f"In job {first}: {causes[0].summary}",
        remedy=f"`muster status {first}` has the crash. Mend it, and run "
        f"`muster cancel {sweep_id}` and `muster rerun --current-code {sweep_id}`. "
        f"Or let the others start as they are, with `muster release {sweep_id}`.",
        sites=causes[0].sites[:1],
        evidence=causes[0].evidence[-3:],
    )


def _likeness(job: Job, cause: Finding) -> object:
    """Equal for crashes that differ only in their numbers and in the jobs' own parameters."""
    words = " ".join([cause.summary, *([] if cause.sites else cause.evidence[-1:])])
    for value in sorted(job.info.parameters.values(), key=len, reverse=True):
        words = re.sub(rf"(?<![\w.]){re.escape(value)}(?!\w|\.\d)", "0", words)
    places = frozenset((site.file.rpartition("/")[2], site.line) for site in cause.sites)
    return cause.code, places, re.sub(r"-?(0x[0-9a-f]+|\d[\d.]*(e[-+]?\d+)?)", "0", words)
