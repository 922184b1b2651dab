"""What the tables tell whoever serves them: the events, and whom to wake."""

from collections.abc import Callable
from dataclasses import dataclass, field

from muster_proto.event_pb2 import Event


@dataclass
class Changes:
    # The ids and names whose watchers have something new to read.
    jobs: set[str] = field(default_factory=set)
    nodes: set[str] = field(default_factory=set)
    needs_scheduling: bool = True
    subscribers: list[Callable[[Event], None]] = field(default_factory=list)

    def publish(self, *events: Event) -> None:
        """Only after the commit."""
        for event in events:
            for subscriber in self.subscribers:
                subscriber(event)
