"""Every transition of a job, and nothing else changes one.

    queued ─▶ preflight ─▶ running ─▶ succeeded, failed, hung, timed-out, cancelled
      ▲  │        │  └─▶ rejected │
      │  └────────┼─────▶         │
      ├───────────┘               │   another node may do
      └───────────────────────────┘   a restart, a preemption, or a look for the cause

`records` holds the steps that all transitions are made of. `preparing` takes each node to its own
plan, `launching` takes them all to the launch, and `running` from there to the end;
`preflight_failures` ends a preflight early, and `queued` changes a job that waits. A running
attempt ends only when each worker has confirmed that its processes are gone, or has been given up.
Why it is being stopped is recorded when the order is given, never guessed afterwards. `events`
turns each change into events.
"""

from muster_analysis.watch.hangs import Watch
from muster_coordinator.lifecycle import preparing, running
from muster_coordinator.lifecycle.preflight_failures import requeue
from muster_coordinator.lifecycle.preparing import begin_attempt
from muster_coordinator.lifecycle.records import (
    create,
    end,
    is_launching,
    may_restart,
    record,
    record_metrics,
    refuse,
    set_activity,
)
from muster_coordinator.lifecycle.running import (
    ask_for_stacks,
    cancel,
    discount,
    is_overdue,
    judge,
    lose_node,
    pass_signal,
    pass_time,
    preempt,
    weigh_idleness,
)
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.state_pb2 import Job

__all__ = [
    "answers", "ask_for_stacks", "begin_attempt", "cancel", "create", "discount", "end", "hear",
    "is_launching", "is_overdue", "judge", "lose_node", "may_restart", "pass_signal", "pass_time",
    "preempt", "record", "record_metrics", "refuse", "requeue", "set_activity", "weigh_idleness",
]  # fmt: skip


def answers(job: Job, index: int, status: AttemptStatus) -> bool:
    """Whether a status is about the order that node `index` has now."""
    assignment = job.parts[index].assignment
    return (status.attempt_id, status.step) == (assignment.attempt_id, assignment.step)


def hear(job: Job, index: int, status: AttemptStatus, watch: Watch, now: float) -> None:
    """Take in a worker's status. One that is late or repeated changes nothing."""
    part = job.parts[index]
    if not answers(job, index, status) or part.HasField("answer") or part.lost:
        return
    if is_launching(job):
        running.hear(job, index, status, watch, now)
    else:
        preparing.hear(job, index, status, now)
