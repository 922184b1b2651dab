"""What is done to a job while it waits: a hold, a new priority, and a promise of room."""

from collections.abc import Sequence

from muster_proto.state_pb2 import Job

# From the end of the preempted jobs' time to save, until the room is no longer kept.
PROMISE_SLACK_S = 15.0


def hold(job: Job, by: str, *, admin: bool) -> None:
    if admin or not job.held_by_admin:
        job.info.held_by, job.held_by_admin = by, admin
        job.ClearField("promised_nodes")


def release(job: Job) -> None:
    job.info.ClearField("held_by")
    job.held_by_admin = False


def prioritise(job: Job, priority: int) -> None:
    job.info.priority = job.spec.priority = priority


def promise(job: Job, nodes: Sequence[str], victims: Sequence[Job], now: float) -> None:
    """The victims have been told to stop."""
    graces = [part.assignment.stop.grace_s for victim in victims for part in victim.parts]
    job.promised_nodes[:] = nodes
    job.promised_until = now + max(graces, default=0) + PROMISE_SLACK_S
    job.promises += 1
