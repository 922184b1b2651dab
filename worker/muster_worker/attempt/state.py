"""One attempt on this node: what it has been told, and what it has to tell."""

from collections.abc import Callable

from muster_proto.node_pb2 import Assignment, AttemptStatus


class Attempt:
    def __init__(self, assignment: Assignment, changed: Callable[[], None]) -> None:
        """`changed` sends the status to the coordinator."""
        self.assignment, self.changed = assignment, changed
        self.status = AttemptStatus(attempt_id=assignment.attempt_id)

    def say(self, activity: str) -> None:
        if activity != self.status.activity:
            self.status.activity = activity
            self.changed()
