"""Who used what: GPU time by day, by user and by node."""

from muster.dashboard.page import Content, Page
from muster.errors import BadInput
from muster.spec.period import parse_since
from muster_analysis.report import usage
from muster_proto.sharing_pb2 import Account

PERIODS = {"7d": "7 days", "30d": "30 days", "90d": "90 days", "365d": "A year"}


class UsagePage(Page):
    path, template, tab = "/usage", "usage.html", "Usage"
    period_s = 30.0

    def content(self) -> Content:
        since = self.query.get("since", "30d")
        if since not in PERIODS:
            raise BadInput(f"'{since[:80]}' is none of the periods: {', '.join(PERIODS)}")
        start = parse_since(since)
        found = self.lab.cluster.usage(start) if self.lab.cluster else None
        values = {
            "since": since,
            "periods": PERIODS,
            "found": found,
            "usage": usage,
            "parts": _parts,
        }
        return Content("Usage", values)


def _parts(account: Account, most: float) -> list[tuple[str, float]]:
    """Each colour of its bar, with its percentage of the longest bar."""
    lost = {
        "peers": account.hung_gpu_seconds,
        "pause": account.crashed_gpu_seconds,
        "data": account.idle_gpu_seconds,
    }
    parts = {"compute": account.gpu_seconds - sum(lost.values())} | lost
    return [
        (kind, round(100 * seconds / most, 2)) for kind, seconds in parts.items() if seconds > 0
    ]
