"""Who waits for whom, in which collective, at which line."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from muster.dashboard.page import Content, Page
from muster.dashboard.pages.following import Following
from muster_analysis.findings import frames
from muster_analysis.live import activity, words
from muster_analysis.report.html.findings import cards
from muster_proto import live_pb2
from muster_proto.finding_pb2 import Finding, Frame
from muster_proto.live_pb2 import LiveRank

# Those that tell of ranks that wait.
_CODES = (
    "collective-mismatch", "collective-cycle", "collective-stalled", "rank-exited", "rank-stuck",
    "rank-slow",
)  # fmt: skip


@dataclass(frozen=True)
class Party:
    """Ranks that do the same at one line."""

    ranks: list[int]
    doing: str
    at: Frame
    nodes: list[str]
    # Zero if it is not known.
    for_s: float = 0
    # It is at work, as in an evaluation, so the wait may well end.
    is_active: bool = False


@dataclass(frozen=True)
class Chain:
    waiting: list[Party]
    # Empty if all have arrived, or wait for each other.
    awaited: list[Party]


def chain_of(ranks: Iterable[LiveRank]) -> Chain:
    by_number = {rank.rank: rank for rank in ranks}
    waiting = [r for r in by_number.values() if r.activity == live_pb2.RANK_ACTIVITY_WAITING]
    wanted = {number for rank in waiting for number in rank.waits_for} - {r.rank for r in waiting}
    awaited = [by_number[number] for number in sorted(wanted) if number in by_number]
    return Chain(_parties(waiting), _parties(awaited))


def _parties(ranks: Iterable[LiveRank]) -> list[Party]:
    alike = collections.defaultdict(list)
    for rank in ranks:
        alike[activity.describe(rank), rank.at.file, rank.at.line].append(rank)
    return [
        Party(
            [rank.rank for rank in some],
            doing,
            some[0].at,
            list(dict.fromkeys(rank.node for rank in some)),
            min(rank.still_s for rank in some),
            some[0].activity in (live_pb2.RANK_ACTIVITY_COMPUTING, live_pb2.RANK_ACTIVITY_LOADING),
        )
        for (doing, _, _), some in alike.items()
    ]


def _chain_in(found: Finding) -> Chain:
    """As it was when the finding was made."""
    parties = [
        Party(list(stack.ranks), stack.label, frames.user_frame(stack.frames) or Frame(), [])
        for stack in found.stacks
    ]
    seen = {number for party in parties for number in party.ranks}
    if unseen := sorted(set(found.ranks) - seen):
        parties.append(Party(unseen, "gone, or with no stack to show", Frame(), []))
    blamed = [party for party in parties if set(party.ranks) & set(found.ranks)]
    others = [party for party in parties if party not in blamed]
    return Chain(others, blamed) if others else Chain(blamed, [])


class WaitsPage(Page):
    path, template = "/jobs/{name}/waits", "waits.html"

    @cached_property
    def _job(self) -> Following:
        return Following(self.lab, self.name)

    def content(self) -> Content:
        report = self._job.refresh()
        ranks = self._job.live.ranks
        past = cards(found for found in report.findings if found.code in _CODES)
        values = {
            "job": report.job,
            "live": self._job.live,
            "chain": chain_of(ranks) if activity.is_stalled(ranks) else None,
            "past": [(card, _chain_in(card.finding)) for card in past],
            "several_attempts": len(report.attempts) > 1,
        }
        return Content(f"Waits in {words.title_of(report.job)}", values)
