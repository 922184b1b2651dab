"""Findings as cards, with one card for a finding that several attempts repeat."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from muster_analysis.findings.frames import is_library
from muster_proto.finding_pb2 import SEVERITY_NOTE, Finding, Frame, Stack
from muster_proto.util import text


@dataclass(frozen=True)
class Card:
    finding: Finding
    # Among the cards, for links.
    place: int
    attempts: list[int]

    @property
    def is_note(self) -> bool:
        return self.finding.severity <= SEVERITY_NOTE

    @property
    def sites(self) -> list[tuple[str, str]]:
        """Each line once, with the ranks that stand at it."""
        ranks: dict[str, list[int]] = {}
        for site in self.finding.sites:
            ranks.setdefault(f"{site.file}:{site.line}", []).append(site.rank)
        return [(line, text.numbered("rank", there)) for line, there in ranks.items()]

    @property
    def stacks(self) -> list[Stack]:
        """Those of the ranks to blame come first."""
        return sorted(self.finding.stacks, key=lambda stack: not self.blames(stack))

    def blames(self, stack: Stack) -> bool:
        return not set(self.finding.ranks).isdisjoint(stack.ranks)


def cards(findings: Iterable[Finding]) -> list[Card]:
    merged: dict[bytes, Card] = {}
    for found in findings:
        bare = Finding()
        bare.CopyFrom(found)
        bare.ClearField("attempt")
        key = bare.SerializeToString(deterministic=True)
        card = merged.setdefault(key, Card(found, len(merged), []))
        if found.HasField("attempt"):
            card.attempts.append(found.attempt)
    return sorted(merged.values(), key=lambda card: -card.finding.severity)


def frame_runs(frames: Sequence[Frame]) -> list[tuple[bool, list[Frame]]]:
    """Innermost first, in runs that are all a library's (True) or all the user's."""
    runs = itertools.groupby(reversed(frames), lambda frame: is_library(frame.file))
    return [(library, list(run)) for library, run in runs]
