"""When a worker sends its next report.

News goes at once. So does each new sample of the ranks, unless the coordinator has so many nodes
that it asks for gaps between them. A report holds the latest sample, however many it has skipped.
"""

import asyncio
import random
from collections.abc import Iterable

from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import ReportGaps
from muster_worker.observe.ranks import SILENT_S

HEARTBEAT_S = 1.0


class Pace:
    def __init__(self) -> None:
        self.gaps = ReportGaps()
        self._due = asyncio.Event()
        self._sent_at, self._sent_stall = 0.0, False
        self._phase = random.random()
        self._timer: asyncio.TimerHandle | None = None

    def news(self) -> None:
        self._due.set()

    def sample(self, status: AttemptStatus) -> None:
        # A stall's end is as urgent as its beginning, or the coordinator would go on timing it.
        urgent = self._sent_stall or _stands_still(status)
        self._no_later_than(self._sent_at + (self.gaps.stall_s if urgent else self._calm_s()))

    def sending(self, statuses: Iterable[AttemptStatus]) -> None:
        """Call it as the report is put together."""
        if self._timer:
            self._timer.cancel()
        self._due.clear()
        self._sent_at, self._timer = asyncio.get_running_loop().time(), None
        slow = self.gaps.calm_s >= HEARTBEAT_S
        self._sent_stall = any(map(_stands_still, statuses))
        self._no_later_than(self._sent_at + (self._calm_s() if slow else HEARTBEAT_S))

    async def until_due(self) -> None:
        await self._due.wait()

    def _calm_s(self) -> float:
        """To its own next beat, or nodes that once got orders together would report together."""
        period_s = self.gaps.calm_s
        return period_s and period_s - (self._sent_at - self._phase * period_s) % period_s

    def _no_later_than(self, moment: float) -> None:
        if self._timer and self._timer.when() <= moment:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(moment, self._due.set)


def _stands_still(status: AttemptStatus) -> bool:
    """The watch times nothing else, so a wait between two steps can be left for later."""
    return any(rank.heartbeat.still or rank.silent_s >= SILENT_S for rank in status.ranks)
