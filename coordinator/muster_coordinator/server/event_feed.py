"""The latest events, numbered, for callers that follow them and may lose their connection."""

import collections
import itertools
import time

from muster_proto.event_pb2 import Event
from muster_proto.service_pb2 import EventsResponse

KEPT = 20_000
PAGE = 1000


class EventFeed:
    def __init__(self) -> None:
        self._events: collections.deque[Event] = collections.deque(maxlen=KEPT)
        # From the clock, so that a cursor from before a restart is older than any since.
        self.cursor = time.time_ns() // 1000

    def add(self, event: Event) -> None:
        self._events.append(event)
        self.cursor += 1

    def after(self, cursor: int) -> EventsResponse:
        oldest = self.cursor - len(self._events)
        missed = not oldest <= cursor <= self.cursor
        start = 0 if missed else cursor - oldest
        page = list(itertools.islice(self._events, start, start + PAGE))
        return EventsResponse(events=page, cursor=oldest + start + len(page), missed=missed)
