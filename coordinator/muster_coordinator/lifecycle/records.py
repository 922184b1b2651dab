"""The changes to a job's record that every transition is made of."""

import math
from collections.abc import Iterable

from muster_analysis.audit import Audit
from muster_analysis.findings import ERROR, cause_first, gave_way, identity
from muster_analysis.live.tracker import last_figures
from muster_analysis.watch import gpu_share
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import ActivityKind, JobInfo, JobSpec, JobState
from muster_proto.metric_pb2 import Metric
from muster_proto.node_pb2 import LaunchOrder, ProbeOrder, ReachOrder, RehearseOrder, SurveyOrder
from muster_proto.state_pb2 import Job, NodeRules, Part

MAX_FINDINGS = 200

Order = SurveyOrder | ProbeOrder | ReachOrder | RehearseOrder | LaunchOrder


def create(info: JobInfo, uid: str, spec: JobSpec, rules: NodeRules, now: float) -> Job:
    job = Job(info=info, spec=spec, uid=uid, rules=rules, queued_at=now, restarts=0)
    job.spec.ClearField("notify")  # secrets, which only JobNotices keeps
    job.info.state, job.info.submitted_at = job_pb2.JOB_STATE_QUEUED, now
    if spec.preemptible:
        job.info.preemptible = True
    if 0 < spec.time_limit_s < math.inf:
        job.info.time_limit_s = spec.time_limit_s
    return job


def may_restart(job: Job) -> bool:
    return job.restarts < job.spec.max_restarts


def set_activity(job: Job, words: str, kind: ActivityKind.ValueType | None = None) -> None:
    job.info.activity = words
    job.info.ClearField("activity_kind")
    if kind:
        job.info.activity_kind = kind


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
    """Add findings, of node `index` if given. Only an error is repeated in a later attempt.

    Ranks do not all show a thing at once, so a finding is rewritten to blame more of them.
    """
    for found in findings:
        if index is not None and not job.rules.only_node:
            found.node = job.attempts[-1].nodes[index].name
        found.attempt, error, key = (
            max(len(job.attempts), 1),
            found.severity == ERROR,
            identity(found),
        )
        same = [old for old in job.findings if old.code == found.code and identity(old) == key]
        current = [
            old for old in same if (old.attempt, old.severity) == (found.attempt, found.severity)
        ]
        if current and set(current[0].ranks) < set(found.ranks):
            current[0].CopyFrom(found)
        elif not (current if error else same) and len(job.findings) < MAX_FINDINGS * (
            5 if error else 1
        ):
            job.findings.append(found)


def record_audit(job: Job, audit: Audit, now: float) -> None:
    training, findings = audit.review(job.attempts[-1], now)
    if training:
        job.attempts[-1].training.CopyFrom(training)
    # An attempt that is being stopped for another reason keeps that as its cause.
    if job.attempts[-1].outcome in (job_pb2.JOB_STATE_UNSPECIFIED, job_pb2.JOB_STATE_SUCCEEDED):
        for found in findings:
            if found.code in job.spec.stop_on:
                found.severity = ERROR
                found.evidence.append(f"--stop-on {found.code} fails the job")
    record(job, findings)


def is_stopped_by_finding(job: Job) -> bool:
    """Whether the attempt has met a finding that --stop-on names, or has outgrown its share."""
    number, codes = len(job.attempts), {*job.spec.stop_on, gpu_share.CODE}
    return any(
        found.code in codes and found.severity == ERROR and found.attempt == number
        for found in job.findings
    )


def record_metrics(job: Job, metrics: Iterable[Metric]) -> None:
    job.attempts[-1].ClearField("metrics")
    job.attempts[-1].metrics.extend(metrics)


def enqueue(job: Job, now: float) -> None:
    _leave_nodes(job)
    job.info.state, job.queued_at = job_pb2.JOB_STATE_QUEUED, now


def refuse(job: Job, state: JobState.ValueType, cause: Finding, now: float) -> None:
    """End a queued job that can never start. What excluded its nodes is then the cause."""
    for found in job.findings:
        if job.excluded.get(found.node) in (identity(found), found.summary):  # as once stored
            found.severity = ERROR
    record(job, [cause])
    end(job, state, now)


def end(job: Job, state: JobState.ValueType, now: float) -> None:
    _leave_nodes(job)
    job.info.state, job.info.ended_at = state, now
    if state != job_pb2.JOB_STATE_CANCELLED:
        job.info.ClearField("signal")
    job.info.ClearField("held_by")
    errors = [f.code for f in cause_first(job.findings) if f.severity == ERROR and not gave_way(f)]
    job.info.cause = errors[0] if errors and state != job_pb2.JOB_STATE_SUCCEEDED else ""
    job.spec.ClearField("environment")
    if trained := [one for one in job.attempts if one.training.steps or one.metrics]:
        job.info.last.CopyFrom(last_figures(trained[-1]))


def _leave_nodes(job: Job) -> None:
    set_activity(job, "")
    job.info.ClearField("running_since")
    for name in ("parts", "rendezvous", "shared_env", "spanning"):
        job.ClearField(name)
