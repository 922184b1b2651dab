"""The changes to a job's record that every transition is made of."""

from collections.abc import Iterable

from muster_analysis.audit import Audit
from muster_analysis.findings import ERROR, cause_first
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobInfo, JobSpec, JobState
from muster_proto.node_pb2 import LaunchOrder, ProbeOrder, ReachOrder, RehearseOrder, SurveyOrder
from muster_proto.state_pb2 import Job, Part

MAX_FINDINGS = 200

Order = SurveyOrder | ProbeOrder | ReachOrder | RehearseOrder | LaunchOrder


def create(info: JobInfo, uid: str, spec: JobSpec, now: float, *, solo: bool) -> Job:
    job = Job(info=info, spec=spec, uid=uid, solo=solo, queued_at=now)
    job.team = solo and spec.max_nodes > 1
    job.info.state, job.info.submitted_at = job_pb2.JOB_STATE_QUEUED, now
    return job


def names_nodes(job: Job) -> bool:
    """Whether there could be any doubt which node is meant."""
    return job.team or not job.solo


def is_launching(job: Job) -> bool:
    """Whether ranks may exist."""
    return any(
        p.assignment.HasField("launch") and not p.assignment.launch.dry_run for p in job.parts
    )


def give(part: Part, order: Order) -> None:
    field = getattr(part.assignment, type(order).__name__.removesuffix("Order").lower())
    field.CopyFrom(order)
    field.SetInParent()
    part.assignment.step += 1
    part.ClearField("answer")


def record(job: Job, findings: Iterable[Finding], index: int | None = None) -> None:
    """Add findings, of node `index` if given. Only an error is repeated in a later attempt."""
    number = max(len(job.attempts), 1)
    for found in findings:
        if index is not None and names_nodes(job):
            found.node = job.attempts[-1].nodes[index].name
        error = found.severity == ERROR
        repeated = [
            old
            for old in job.findings
            if (old.code, old.summary, old.node) == (found.code, found.summary, found.node)
            and (not error or (old.attempt == number and old.severity == ERROR))
        ]
        if repeated:  # ranks do not all show a thing at once
            repeated[0].ranks.extend(sorted(set(found.ranks) - set(repeated[0].ranks)))
            repeated[0].ranks.sort()
        elif len(job.findings) < MAX_FINDINGS * (5 if error else 1):
            job.findings.append(found)
            job.findings[-1].attempt = number


def record_audit(job: Job, audit: Audit, now: float) -> None:
    """A finding's numbers move with each review, so it is rewritten only to blame more ranks.

    That is common, since the ranks' measures do not arrive together.
    """
    training, findings = audit.review(job.attempts[-1], now)
    if training:
        job.attempts[-1].training.CopyFrom(training)
    for found in findings:
        old = next((f for f in job.findings if (f.code, f.node) == (found.code, found.node)), None)
        if old is None:
            record(job, [found])
        elif old.attempt == len(job.attempts) and set(old.ranks) < set(found.ranks):
            found.attempt = old.attempt
            old.CopyFrom(found)


def enqueue(job: Job, now: float) -> None:
    _leave_nodes(job)
    job.info.state, job.info.activity, job.queued_at = job_pb2.JOB_STATE_QUEUED, "", now


def refuse(job: Job, state: JobState.ValueType, cause: Finding, now: float) -> None:
    """End a queued job that can never start. What excluded its nodes is then the cause."""
    for found in job.findings:
        if found.summary == job.excluded.get(found.node):
            found.severity = ERROR
    record(job, [cause])
    end(job, state, now)


def end(job: Job, state: JobState.ValueType, now: float) -> None:
    _leave_nodes(job)
    job.info.state, job.info.ended_at, job.info.activity = state, now, ""
    if state != job_pb2.JOB_STATE_CANCELLED:
        job.info.ClearField("signal")
    errors = [found.code for found in cause_first(job.findings) if found.severity == ERROR]
    job.info.cause = errors[0] if errors and state != job_pb2.JOB_STATE_SUCCEEDED else ""
    job.spec.ClearField("environment")


def _leave_nodes(job: Job) -> None:
    for name in ("parts", "rendezvous", "shared_env", "spanning"):
        job.ClearField(name)
