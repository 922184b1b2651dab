"""Round numbers to label an axis with."""

import math
from dataclasses import dataclass

_TIME_UNITS = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "µs"))
_COUNT_UNITS = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


@dataclass(frozen=True)
class Tick:
    # A share of the axis, from its low end.
    at: float
    label: str


def round_step(span: float, most: int) -> float:
    """The least of 1, 2 or 5 times a power of ten that covers `span` in `most` steps."""
    least = max(span / most, 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    return next(m * power for m in (1, 2, 5, 10) if m * power >= least * (1 - 1e-9))


def multiples(low: float, high: float, step: float) -> list[float]:
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [count * step for count in range(first, last + 1)]


def time_ticks(total_s: float) -> list[Tick]:
    size, unit = next((u for u in _TIME_UNITS if total_s >= 3 * u[0]), _TIME_UNITS[-1])
    total = total_s / size
    values = multiples(0, total, round_step(total, 6))
    return [Tick(value / total, f"{value:g} {unit}" if value else "0") for value in values]


def count_ticks(total: float) -> list[Tick]:
    size, unit = next((u for u in _COUNT_UNITS if total >= 3 * u[0]), _COUNT_UNITS[-1])
    values = multiples(0, total, max(round_step(total, 6), 1))
    return [Tick(value / total, f"{value / size:g}{unit}" if value else "0") for value in values]
