"""Curves as SVG paths in a unit box, which the page stretches to whatever room it has."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muster_analysis.report.html.axes import Tick, multiples, round_step

BOX = 1000
# Beyond this, the span between two values would overflow.
_LIMIT = 1e300

# A value of None breaks the line.
Point = tuple[float, float | None]


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    title: str
    remark: str
    x_name: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    # Each series' name and path.
    lines: list[tuple[str, str]]
    # Where the values stop being finite, as a share of the axis.
    broken_at: float | None


def chart(
    title: str,
    remark: str,
    series: Sequence[Series],
    x_name: str,
    x_ticks: Callable[[float], list[Tick]],
    *,
    reach: Sequence[float] = (),
    logarithmic: bool = False,
) -> Chart:
    """The x axis starts at zero. The y axis covers the values and all of `reach`."""
    points = [point for one in series for point in one.points]
    width = max(x for x, _ in points)
    width = width if width > 1e-6 else 1.0
    values = [_bounded(y) for _, y in points if y is not None]
    height, y_ticks = (_log_axis if logarithmic else _linear_axis)([*values, *reach] or [0.0])
    lines = [(one.name, _path(one.points, width, height)) for one in series]
    broken_at = next((x / width for x, y in points if y is None), None)
    return Chart(title, remark, x_name, x_ticks(width), y_ticks, lines, broken_at)


def _bounded(value: float) -> float:
    return min(max(value, -_LIMIT), _LIMIT)


def _linear_axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[Tick]]:
    low, high = min(values), max(values)
    # A flat curve needs room around it, and labels of six digits that differ.
    margin = max(abs(high) * 1e-3 - (high - low), 0) if max(abs(low), abs(high)) > 1e-100 else 1
    low, high = low - margin if low else 0, high + margin
    step = round_step(high - low, 5)
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step

    def height(value: float) -> float:
        return (value - low) / (high - low)

    return height, [Tick(height(value), f"{value:g}") for value in multiples(low, high, step)]


def _log_axis(values: Sequence[float]) -> tuple[Callable[[float], float], list[Tick]]:
    low = math.floor(math.log10(min(values)))
    high = max(math.ceil(math.log10(max(values))), low + 1)

    def height(value: float) -> float:
        return (math.log10(value) - low) / (high - low)

    powers = range(high, low - 1, -math.ceil((high - low) / 5))
    return height, [Tick((power - low) / (high - low), f"{10.0**power:g}") for power in powers]


def _path(points: Sequence[Point], width: float, height: Callable[[float], float]) -> str:
    path, joined = [], False
    for x, y in points:
        if y is not None:
            place = f"{BOX * max(x, 0) / width:.0f} {BOX * (1 - height(_bounded(y))):.0f}"
            # "h0" draws a dot, so that a lone point shows.
            path.append(f"L{place}" if joined else f"M{place}h0")
        joined = y is not None
    return "".join(path)
