"""What users see of a job."""

from typing import Any

from muster_analysis.findings import cause_first
from muster_proto import job_pb2
from muster_proto.contract_json import SCHEMA
from muster_proto.job_pb2 import Attempt, Report
from muster_proto.state_pb2 import Job


def report_of(job: Job) -> Report:
    report = Report(
        schema=SCHEMA, job=job.info, findings=cause_first(job.findings), events=job.events
    )
    report.attempts.extend(a for a in job.attempts if a.HasField("launched_at"))
    if job.attempts and not job.attempts[-1].HasField("launched_at"):
        dry_run = job.spec.purpose == job_pb2.PURPOSE_DRY_RUN
        if dry_run and job.info.state == job_pb2.JOB_STATE_SUCCEEDED:
            report.attempts.append(job.attempts[-1])
        else:
            report.plan.CopyFrom(job.attempts[-1])
    return report


def trained_attempt(report: Report) -> Attempt:
    """The attempt whose figures stand for the job: the latest that was timed, if any was."""
    return max(
        reversed(report.attempts),
        key=lambda attempt: (attempt.training.step.total_s > 0, attempt.HasField("training")),
        default=report.plan,
    )


def measured(message: Any, field: str) -> Any:
    """An optional field's value, or None where protobuf would give zero for an absent one."""
    return getattr(message, field) if message.HasField(field) else None
