"""The worker's decisions, which keep any attempt from starting twice."""

from collections.abc import Collection, Sequence

from muster_proto.job_pb2 import GpuRequest
from muster_proto.node_pb2 import Assignment, AttemptStatus


def unwanted(attempts: Collection[str], assignments: Sequence[Assignment]) -> list[str]:
    """Attempts that have ended or been superseded. They go before any new one starts."""
    return sorted(set(attempts) - {assignment.attempt_id for assignment in assignments})


def answer_without_memory(assignment: Assignment) -> AttemptStatus | None:
    """The answer to an order for an attempt that this worker has neither surveyed nor adopted.

    None means that the order is carried out. Anything past a survey was begun by an earlier
    worker, whose claims and listeners have gone with it.
    """
    if assignment.HasField("survey"):
        return None
    status = AttemptStatus(attempt_id=assignment.attempt_id, step=assignment.step, done=True)
    if assignment.launch.confirmed:
        status.exit.lost, status.exit.error = True, "its worker has no record of the launch"
    else:
        status.claim_lost = True
    return status


def is_last_choice(assignment: Assignment) -> bool:
    """Whether the GPUs that are rehearsed on are the attempt's for good, so that others may survey.

    After a failure, a job that can do with fewer is given another set from the same survey.
    """
    wanted = assignment.spec.gpus
    counted = wanted.kind == GpuRequest.KIND_COUNT
    return counted and len(assignment.rehearse.placement.gpus) <= wanted.min
