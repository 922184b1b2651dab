"""Who joined a job that never got going, from the roll calls of Lightning and torch."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster_analysis.diagnose.seen import MAX_KEPT, Seen, quoted
from muster_analysis.findings import ERROR, finding
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.lines import Text
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text

# A roll call that is followed by more than this many lines was answered.
QUIET_LINES = 30

_MEMBER = r"GLOBAL_RANK: \d{1,6}, MEMBER: (\d{1,6})/(\d{1,6})"
_BARRIER = r"\(world_size=(\d{1,6}), (?:worker_count|num_workers_joined)=(\d{1,6})"
_ANSWERED = re.compile(r"processes registered|Completed store-based barrier|Epoch \d")
# Lightning prints this once all have joined, but its early versions did before each one joined.
_DEVICES = r"LOCAL_RANK: \d+ - CUDA_VISIBLE"


@dataclass
class RollCall:
    # Each member's number, from 1, and the size of the job, by the line that announced it.
    members: dict[Seen, tuple[int, int]] = field(default_factory=dict)
    # The last count of a barrier: the line, those expected and those who came.
    barrier: tuple[Seen, int, int] | None = None
    answered: bool = False
    last_line: int = 0
    lines_since: int = 0

    def read(self, passage: Text, file: str) -> None:
        for match, line in passage.find(_MEMBER):
            if len(self.members) < MAX_KEPT:
                self.members[Seen.of(file, line)] = int(match[1]), int(match[2])
        for match, line in passage.find(_BARRIER):
            self.barrier = Seen.of(file, line), int(match[1]), int(match[2])
        self.answered = self.answered or bool(_ANSWERED.search(passage.plain))
        calls = [*self.members, *(self.barrier[:1] if self.barrier else ())]
        last = max((seen.line for seen in calls), default=0)
        if calls and any(line.number > last for _, line in passage.find(_DEVICES)):
            self.answered = True
        self.last_line, self.lines_since = last, passage.lines[-1].number - last


def unanswered(calls: Sequence[RollCall], timed_out: bool) -> Finding | None:
    """`timed_out` says that the logs show the wait to have failed, however they go on."""
    calls = [call for call in calls if call.members or call.barrier]
    if not timed_out and any(c.answered or c.lines_since > QUIET_LINES for c in calls):
        return None
    for seen, expected, came in (call.barrier for call in calls if call.barrier):
        if came != expected:
            code = "node-missing" if came < expected else "rank-misconfigured"
            return _finding(code, f"{came} processes joined a job of {expected}", [seen])
    members = {seen: member for call in calls for seen, member in call.members.items()}
    counts = Counter(number for number, _ in members.values())
    expected = max((size for _, size in members.values()), default=0)
    if twice := [number - 1 for number, count in counts.items() if count > 1]:
        summary = f"more than one process joined as {text.numbered('rank', twice)}"
        found = _finding("rank-misconfigured", summary, list(members))
        found.ranks[:] = sorted(twice)
        return found
    # Only the first member says that all have come, so another node's log proves nothing.
    if 1 in counts and len(counts) < expected:
        summary = f"the log ends with only {len(counts)} of {expected} processes having joined"
        found = _finding("node-missing", summary, list(members))
        found.remedy += " Lightning under Slurm needs --ntasks-per-node equal to its devices."
        return found
    return None


def _finding(code: str, summary: str, lines: list[Seen]) -> Finding:
    remedy = KNOWN_FAILURES[code].remedy
    return finding(code, ERROR, summary, remedy=remedy, evidence=quoted(lines))
