"""The time that accounts cover, in this machine's days."""

import contextlib
import math
import re
import time
from datetime import date, datetime, timedelta

from muster.errors import BadInput
from muster.spec.options import parse_duration

# Without a start, and at the most.
USUAL_DAYS, MAX_DAYS = 30, 3660


def parse_since(value: str) -> float:
    """Unix time."""
    written = value.strip()
    # As durations, 2026-03 and 20260301 would be so many days and hours, or seconds.
    if short := re.fullmatch(r"(20\d\d)(?:-(\d\d)|([01]\d)([0-3]\d))", written):
        written = f"{short[1]}-{short[2] or short[3]}-{short[4] or '01'}"
    if written[4:5] == "-" and written.count("-") > 1:
        with contextlib.suppress(ValueError, OverflowError):
            return max(datetime.fromisoformat(written.replace("Z", "+00:00")).timestamp(), 0)
    with contextlib.suppress(ValueError):
        if (seconds := parse_duration(written)) < math.inf:
            return max(time.time() - seconds, 0)
    raise BadInput(f"--since: '{value[:80]}' is not a time such as 7d, 12h or 2026-03-01")


def days(since: float) -> dict[str, float]:
    """The start of each day up to today, by its date."""
    today = date.today()
    count = (today - date.fromtimestamp(since)).days + 1 if since else USUAL_DAYS
    dates = [today - timedelta(days=back) for back in reversed(range(min(count, MAX_DAYS)))]
    return {day.isoformat(): datetime(day.year, day.month, day.day).timestamp() for day in dates}
