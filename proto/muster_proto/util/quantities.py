"""Measurements in words. None is a value that could not be measured."""

import math

UNKNOWN = "unknown"
# By the fields of StepTime.
PART_NAMES = {"data_s": "data wait", "compute_s": "compute", "peers_s": "waiting for peers"}


def number(value: float | None) -> str:
    """Three digits, or all those of a whole number: 0.0003, 31.4, 12,500."""
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def seconds(value: float | None, *, rough: bool = False) -> str:
    """Such as "31.4 ms" or "2.37 min"; or `rough`, "0 s" or "2 min"."""
    if value is None:
        return UNKNOWN
    for least, size, unit in (
        (7200, 3600, "h"),
        (120, 60, "min"),
        (0 if rough else 0.9995, 1, "s"),
    ):
        if abs(value) >= least:
            amount = round(value / size, 1 if unit == "h" else 0) if rough else value / size
            return f"{number(amount)} {unit}"
    return f"{number(round(value * 1000, 2))} ms"


def size(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if 0 < value < 2**19:
        return f"{number(value / 2**10)} KiB" if value >= 2**10 else f"{number(value)} B"
    return f"{number(value / 2**30)} GiB" if value >= 2**30 else f"{number(value / 2**20)} MiB"


def percent(share: float | None) -> str:
    return (
        UNKNOWN if share is None or not math.isfinite(share) else f"{number(round(share * 100))}%"
    )
