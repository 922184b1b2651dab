"""Time during which the worker ran."""

# A longer gap means that the worker was suspended, probably along with what it watches.
LONGEST_STEP_S = 1.0


class RunningClock:
    def __init__(self) -> None:
        self._last: float | None = None
        self._total = 0.0

    def advance(self, monotonic: float) -> float:
        if self._last is not None:
            self._total += min(monotonic - self._last, LONGEST_STEP_S)
        self._last = monotonic
        return self._total
