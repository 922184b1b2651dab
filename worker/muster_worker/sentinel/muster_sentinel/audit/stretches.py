"""A run divided where its pace, or its wait for data, changes."""

from __future__ import annotations

from typing import Any, NamedTuple

SHORTEST_STEPS = 16
MAX_STRETCHES = 24
# Of a step's length.
ALIKE = 0.2

_TIMED = "total_s", "data_s", "restart_s", "own_data_s"


class _Sums(NamedTuple):
    steps: int = 0
    total_s: float = 0.0
    data_s: float = 0.0
    timed: int = 0
    # Those of _TIMED.
    spans: tuple[float, ...] = (0.0,) * len(_TIMED)

    def plus(self, other: _Sums) -> _Sums:
        return _Sums(
            self.steps + other.steps,
            self.total_s + other.total_s,
            self.data_s + other.data_s,
            self.timed + other.timed,
            tuple(map(sum, zip(self.spans, other.spans))),
        )

    def distance(self, other: _Sums) -> float:
        own, others = self.total_s / self.steps, other.total_s / other.steps
        data = self.data_s / self.steps - other.data_s / other.steps
        return max(abs(own - others), abs(data)) / max(own, others, 1e-9)


class Stretches:
    def __init__(self) -> None:
        # Each with its first step.
        self._closed: list[tuple[int, _Sums]] = []
        self._steps, self._total_s, self._data_s = 0, 0.0, 0.0
        # Timing adds its steps here, each with the spans of _TIMED.
        self.timed: list[tuple[float, ...]] = []

    def add(self, last_step: int, steps: int, total_s: float, data_s: float) -> None:
        self._steps += steps
        self._total_s += total_s
        self._data_s += data_s
        if self._steps < SHORTEST_STEPS:
            return
        spans = tuple(map(sum, zip(*self.timed))) or _Sums().spans
        new = _Sums(self._steps, self._total_s, self._data_s, len(self.timed), spans)
        closed = [*self._closed, (last_step - new.steps + 1, new)]
        self._steps, self._total_s, self._data_s = 0, 0.0, 0.0
        self.timed.clear()

        def loss(place: int) -> float:
            one, other = closed[place - 1][1], closed[place][1]
            return one.distance(other) ** 2 * min(one.steps, other.steps)

        joined = 0
        if len(closed) > 1 and closed[-2][1].distance(new) < ALIKE:
            joined = len(closed) - 1
        elif len(closed) > MAX_STRETCHES:
            joined = min(range(1, len(closed) - 1), key=loss)
        if joined:
            (first, one), (_, other) = closed[joined - 1 : joined + 1]
            closed[joined - 1 : joined + 1] = [(first, one.plus(other))]
        self._closed = closed

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "first_step": first,
                "steps": sums.steps,
                "total_s": sums.total_s,
                "data_s": sums.data_s,
                "timed_steps": sums.timed,
                "timed": dict(zip(_TIMED, sums.spans)),
            }
            for first, sums in self._closed
        ]
