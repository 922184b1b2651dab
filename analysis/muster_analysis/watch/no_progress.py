"""Warning of a job that has stopped though no rank is seen to wait. It is never killed for that.

The recorder misses a replayed CUDA graph, another library's collectives, and a loop that polls.
"""

import collections
from collections.abc import Sequence

from muster_analysis.findings import WARNING, finding, frames
from muster_analysis.watch import verdicts
from muster_analysis.watch.waits import pending
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text
from muster_proto.watch_pb2 import RankObservation

SHORTEST_S = 20.0
# Beside the longest of the recent gaps between two signs of progress.
TIMES_LONGER = 10
RECENT_GAPS = 100
# With no optimizer in sight, this many collectives show that the job is under way.
UNDER_WAY = 10
# A rank that is seen at more places is going through code, as in an evaluation.
FEW_STACKS = 8
# Then the job gets this long, whatever the ranks are doing.
LONGEST_S = 1800.0
MAX_WARNINGS = 5


class Standstill:
    def __init__(self, hang_timeout_s: float) -> None:
        self._shortest_s = max(SHORTEST_S, hang_timeout_s)
        self._gaps: collections.deque[float] = collections.deque(maxlen=RECENT_GAPS)
        self._lasted_s = 0.0
        self._stacks: dict[int, set[int]] = collections.defaultdict(set)
        self._warned_at: set[frozenset[str]] = set()
        self._has_begun = self._warned = False

    def count(self, live: Sequence[RankObservation], lasted_s: float) -> None:
        """`lasted_s` is for how long no rank has made progress."""
        if not lasted_s:
            if self._has_begun:  # imports say nothing of the pace
                self._gaps.append(self._lasted_s)
            self._has_begun = all(rank.heartbeat.joined or rank.heartbeat.steps for rank in live)
            self._stacks.clear()
            self._warned = False
        self._lasted_s = lasted_s

    def warnings(self, live: Sequence[RankObservation]) -> list[Finding]:
        usual_s = max(self._gaps, default=0)
        limit_s = max(self._shortest_s, TIMES_LONGER * usual_s)
        if self._warned or self._lasted_s < limit_s / 2:
            return []
        for rank in live:
            if len(seen := self._stacks[rank.rank]) <= FEW_STACKS:
                seen.add(hash(tuple((frame.file, frame.line) for frame in rank.heartbeat.stack)))
        at_work = any(
            len(self._stacks[rank.rank]) > FEW_STACKS or rank.heartbeat.in_network_call
            for rank in live
        )
        if self._lasted_s < max(limit_s, LONGEST_S * at_work) or not self._has_trained(live):
            return []
        self._warned = True
        places = frozenset(frames.at(rank.heartbeat.stack) for rank in live)
        if places in self._warned_at or len(self._warned_at) >= MAX_WARNINGS:
            return []
        self._warned_at.add(places)
        summary = (
            f"no rank has finished a step or a collective for {text.duration(self._lasted_s)}, "
            f"after pauses of at most {text.duration(max(usual_s, 1))}: {verdicts.places(live)}"
        )
        return [
            finding(
                "no-progress",
                WARNING,
                summary,
                subject="".join(sorted(places)).strip(),
                sites=[s for r in live for s in frames.sites_of(r.rank, verdicts.stack_of(r))],
                stacks=verdicts.stacks(live),
                evidence=verdicts.unfinished(live),
            )
        ]

    def _has_trained(self, live: Sequence[RankObservation]) -> bool:
        """Loading before the first step takes as long as it takes, and so does the way out."""
        beats = [rank.heartbeat for rank in live]
        if all(beat.left or beat.HasField("finished_at") for beat in beats):
            return False
        suspect = any(beat.steps or beat.HasField("call") for beat in beats)
        entered = max((group.entered for beat in beats for group in beat.groups), default=0)
        return suspect or any(map(pending, live)) or entered >= UNDER_WAY
