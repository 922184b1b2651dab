"""Accounts as the cells of a table, and as CSV."""

import csv
import io
from collections.abc import Iterable

from muster_proto.sharing_pb2 import Account
from muster_proto.util import text
from muster_proto.util.quantities import UNKNOWN

HEADINGS = ("GPU hours", "Utilisation", "Starts", "Mean wait", "Hung", "Crashed", "Idle")

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"


def hours(seconds: float) -> str:
    return "<0.01" if 0 < seconds < 18 else f"{seconds / 3600:,.2f}"


def cells(account: Account) -> list[str]:
    """Under HEADINGS."""
    lost = account.hung_gpu_seconds, account.crashed_gpu_seconds, account.idle_gpu_seconds
    unknown = UNKNOWN if account.gpu_seconds else ""
    return [
        hours(account.gpu_seconds),
        f"{account.utilisation_percent:.0f}%" if account.measured_gpu_seconds else unknown,
        f"{account.starts:,}",
        text.duration(account.waited_seconds / account.starts) if account.starts else "",
        *map(hours, lost),
    ]


def as_csv(by: str, accounts: Iterable[Account]) -> str:
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    lost = [f"{kind}_gpu_hours" for kind in ("hung", "crashed", "idle")]
    writer.writerow([by, "gpu_hours", "utilisation_percent", "starts", "waited_hours", *lost])
    for one in accounts:
        times = (
            one.waited_seconds,
            one.hung_gpu_seconds,
            one.crashed_gpu_seconds,
            one.idle_gpu_seconds,
        )
        writer.writerow(
            [
                one.name if by == "day" else _as_text(one.name),
                f"{one.gpu_seconds / 3600:.6f}",
                f"{one.utilisation_percent:.1f}" if one.measured_gpu_seconds else "",
                one.starts,
                *(f"{seconds / 3600:.6f}" for seconds in times),
            ]
        )
    return table.getvalue()


def _as_text(name: str) -> str:
    """A spreadsheet would run `=x`, drop the zeros of `007`, and take `mar-1` for a date."""
    name = text.one_line(name)
    lower = name.lower()
    dated = lower[:3] in _MONTHS.split() and lower[-1:].isdigit()
    plain = name[:1].isalpha() and not dated and lower not in ("true", "false")
    return name if plain else f"'{name}"
