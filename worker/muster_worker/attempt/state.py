"""One attempt on this node: what it has been told, and what it has to tell."""

from collections.abc import Callable

from muster_proto.node_pb2 import Assignment, AttemptStatus


class Attempt:
    def __init__(
        self, assignment: Assignment, changed: Callable[[], None], sampled: Callable[[], None]
    ) -> None:
        """Both send the status to the coordinator: `changed` at once, and `sampled` at its pace."""
        self.assignment, self.changed, self.sampled = assignment, changed, sampled
        self.status = AttemptStatus(attempt_id=assignment.attempt_id)

    def say(self, activity: str) -> None:
        if activity != self.status.activity:
            self.status.activity = activity
            self.changed()
