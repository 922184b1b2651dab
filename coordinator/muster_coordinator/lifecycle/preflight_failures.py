"""What becomes of a preflight that cannot go on: another try, other nodes, or the end."""

from muster_analysis.findings import ERROR, WARNING, identity
from muster_analysis.planning import steps
from muster_coordinator.lifecycle.records import end, enqueue, record
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobState
from muster_proto.state_pb2 import Job


def requeue(job: Job, now: float) -> None:
    """Give up a preflight as if it had never begun. The job keeps its place in the queue."""
    if job.post_mortem:
        end_unlaunched(job, job_pb2.JOB_STATE_REJECTED, now)
        return
    del job.attempts[-1]
    enqueue(job, job.queued_at)


def start_again(job: Job, now: float) -> None:
    """After a passing mishap, such as an outsider taking a GPU between survey and claim."""
    requeue(job, now)
    job.not_before = now + steps.SURVEY_AGAIN_S


def give_up_if_again(job: Job, index: int, found: Finding, now: float) -> None:
    """A brief outage or a briefly full disk looks broken too, so once is not enough."""
    if not job.rules.only_node:
        found.node = job.attempts[-1].nodes[index].name
    if identity(found) in map(identity, job.findings):
        give_up_on(job, index, [found], now)
    else:
        record(job, [found], index)
        start_again(job, now)


def give_up_on(job: Job, index: int, findings: list[Finding], now: float) -> None:
    """This node cannot run this job. In a queue, or with a range of nodes, others may."""
    if job.rules.needs_every_node or job.post_mortem:
        if not (job.rules.only_node or job.post_mortem):
            findings[0].severity = ERROR
        record(job, findings, index)
        end_unlaunched(job, job_pb2.JOB_STATE_REJECTED, now)
        return
    for found in findings:
        found.severity = min(found.severity, WARNING)
    record(job, findings, index)
    job.excluded[job.attempts[-1].nodes[index].name] = identity(findings[0])
    requeue(job, now)


def end_unlaunched(job: Job, state: JobState.ValueType, now: float) -> None:
    job.attempts[-1].ended_at = now
    end(job, job.attempts[-2].outcome if job.post_mortem else state, now)
