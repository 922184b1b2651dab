"""How the training goes just now. The fields are those of Pace in watch.proto."""

from __future__ import annotations

import collections
from typing import Any

WINDOW_S = 5.0
# A step is overdue after this long, and after this many of the recent ones.
OVERDUE_S, OVERDUE_STEPS = 3.0, 3


class Pace:
    def __init__(self) -> None:
        # The end of a step, its number, and all the time in loaders until then.
        self._marks: collections.deque[tuple[float, int, float]] = collections.deque()

    def describe(self, steps: int, stepped_at: float, data_s: float, now: float) -> dict[str, Any]:
        marks = self._marks
        if marks and steps < marks[-1][1]:  # the script has begun another training
            marks.clear()
        if not marks or (steps > marks[-1][1] and stepped_at > marks[-1][0]):
            marks.append((stepped_at, steps, data_s))
        while len(marks) > 2 and marks[0][0] < stepped_at - WINDOW_S:
            marks.popleft()
        fields: dict[str, Any] = {"step": steps}
        span_s, count, loading_s = (new - old for old, new in zip(marks[0], marks[-1]))
        if count:
            fields.update(steps_per_s=count / span_s, data_share=loading_s / span_s)
            if now - stepped_at > max(OVERDUE_S, OVERDUE_STEPS * span_s / count):
                fields["paused_s"] = int(now - stepped_at)
        return fields
