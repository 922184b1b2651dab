"""Getting each signal to the ranks once, although a scheduler may signal every process itself.

The shim is in a session of its own, as the ranks are. What has reached it has reached them.
"""

import math
from collections.abc import Collection

from muster_worker.programs.system import JOB_SIGNALS
from muster_worker.shim import processes

# Word from another node can be quicker than this node's scheduler.
HOLD_S = 0.3
SAME_S = 5.0


class Signals:
    def __init__(self, *, scheduled: bool) -> None:
        self._scheduled = scheduled
        self._seen_at: dict[int, float] = {}
        self._held: list[tuple[float, int, list[int]]] = []

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def witness(self, numbers: bytes, now: float) -> None:
        self._seen_at.update(dict.fromkeys(numbers, now))

    def send(self, pids: Collection[int], number: int, now: float) -> None:
        if self._scheduled and number in JOB_SIGNALS:
            self._held.append((now + HOLD_S, number, list(pids)))
        else:
            processes.send(pids, number)

    def advance(self, now: float) -> None:
        while self._held and self._held[0][0] <= now:
            _, number, pids = self._held.pop(0)
            if now - self._seen_at.pop(number, -math.inf) > SAME_S:
                processes.send(pids, number)
