"""What users see of a job."""

from typing import Any

from muster_analysis.findings import cause_first
from muster_proto import job_pb2
from muster_proto.contract_json import SCHEMA, word
from muster_proto.job_pb2 import Attempt, JobSpec, Report
from muster_proto.snapshot_pb2 import Provenance
from muster_proto.state_pb2 import Job
from muster_proto.util import text


def report_of(job: Job) -> Report:
    report = Report(
        schema=SCHEMA, job=job.info, findings=cause_first(job.findings), events=job.events
    )
    if job.spec.command:
        report.provenance.CopyFrom(_provenance(job.spec))
    if job.HasField("profile"):
        report.profile.CopyFrom(job.profile)
    report.attempts.extend(a for a in job.attempts if a.HasField("launched_at"))
    if job.attempts and not job.attempts[-1].HasField("launched_at"):
        dry_run = job.spec.purpose == job_pb2.PURPOSE_DRY_RUN
        if dry_run and job.info.state == job_pb2.JOB_STATE_SUCCEEDED:
            report.attempts.append(job.attempts[-1])
        else:
            report.plan.CopyFrom(job.attempts[-1])
    return report


def _provenance(spec: JobSpec) -> Provenance:
    found = Provenance(
        command=[word.decode(errors="replace") for word in spec.command],
        folder=text.printable(spec.workdir.decode(errors="replace")),
        python=spec.python,
        snapshot=spec.code.snapshot or None,
    )
    found.MergeFrom(spec.provenance)
    return found


def origins(report: Report) -> dict[str, str | None]:
    """The provenance, for people. None is unknown."""
    known = report.provenance
    state = {True: " with changes", False: "", None: ", perhaps with changes"}
    commit = known.git_commit[:12] + state[measured(known, "git_dirty")]
    return {
        "folder": known.folder or None,
        "git commit": commit if known.git_commit else (known.torch and "none") or None,
        "snapshot": known.snapshot[:12] or (known.folder and "none") or None,
        "Python": known.python or None,
        "torch": known.torch or None,
        "CUDA": known.cuda or None,
        "NCCL": known.nccl or None,
    }


def known_origins(report: Report) -> list[str]:
    facts = origins(report).items()
    return [f"{name} {value}" for name, value in facts if value not in (None, "none")]


def outcome_of(attempt: Attempt) -> str:
    preempted = attempt.outcome == job_pb2.JOB_STATE_QUEUED
    return "preempted" if preempted else word(job_pb2.JobState, attempt.outcome)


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
