"""What users see of a job."""

from muster_coordinator.findings import cause_first
from muster_proto import job_pb2
from muster_proto.contract_json import SCHEMA
from muster_proto.job_pb2 import Report
from muster_proto.state_pb2 import Job


def report_of(job: Job) -> Report:
    report = Report(schema=SCHEMA, job=job.info, findings=cause_first(job.findings))
    report.attempts.extend(a for a in job.attempts if a.HasField("launched_at"))
    if job.attempts and not job.attempts[-1].HasField("launched_at"):
        dry_run = job.spec.purpose == job_pb2.PURPOSE_DRY_RUN
        if dry_run and job.info.state == job_pb2.JOB_STATE_SUCCEEDED:
            report.attempts.append(job.attempts[-1])
        else:
            report.plan.CopyFrom(job.attempts[-1])
    return report
