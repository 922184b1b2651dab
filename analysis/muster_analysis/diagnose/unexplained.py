"""Errors that Muster does not know. They are quoted, so that no log passes for a healthy one."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from muster_analysis.diagnose.seen import MAX_KEPT, SURVIVED_LINES, Seen, known_ranks, quoted, who
from muster_analysis.findings import ERROR, NOTE, WARNING, finding, recognising
from muster_analysis.findings.lines import MAX_QUOTE, Line, Text
from muster_analysis.findings.tracebacks import HEADING
from muster_proto.finding_pb2 import Finding

LANDMARKS = {"NCCL WARN": 2}

# What a process says as it ends.
_FATAL = re.compile(
    # An "error" that is only a number with a decimal point is a metric.
    r"^\W{0,4}(?:E\s+)?[\w.]*(?:Error|Exception) ?:(?!:|(?<!KeyError:)\s*\d+\.\d\S*\s*$)"
    r"|^\s*what\(\):|Fatal Python error|we are taking the entire process down"
    r"|[Ss]egmentation fault|\(core dumped\)|^Bus error|Caught signal \d"
    r"|(?:NCCL|Test CUDA) failure|NCCL error in|Test timeout \(\d"
    r"|^Killed\s*$|line \d+: +\d+ Killed|finished with exit code 13[79]"
    r"|(?:srun|sbatch|salloc|\.py): error: |error: \*\*\* (?:JOB|STEP) "
    r"|symbol lookup error|error while loading shared libraries|: Assertion `.*' failed\."
    r"|THCudaCheck FAIL|nccl\w+ failed: |A worker died or was killed|^\[?F\d{3,4} \d"
)
# These only introduce the error that follows them.
_WRAPPER = re.compile(r"Caught \w+ in (?:replica|DataLoader worker|pin memory)")
_WORRYING = re.compile(
    rf"\b(?:ERROR|FATAL|CRITICAL)\b|\b(?:[Ee]rror|[Ff]atal): |^\[?E\d{{3,4}} \d|Bus Error|AER: "
    r"|\[[EF]\d{0,4} \w+\.\w+:\d+\]"
    rf"|^\W{{0,4}}undefined symbol|{re.escape(HEADING)}"
)
_NCCL_PROCESS = re.compile(r"([\w.-]{1,80}:\d{1,9}):\d{1,9} \[(\d{1,3})\]")
_NCCL_RANK = re.compile(r"\brank (\d{1,5}) n[rR]anks (\d{1,6})")


@dataclass
class Unexplained:
    fatal: Seen | None = None
    worrying: Seen | None = None
    warnings: list[Seen] = field(default_factory=list)
    last_line: int = 0
    # Each process's rank in the largest of its communicators, with that one's size.
    _ranks: dict[str, tuple[int, int]] = field(default_factory=dict)

    def read(self, passage: Text, file: str, known: Collection[int], caught: set[int]) -> None:
        """`known` are the lines that mean something else, and `caught` those that ended nothing."""
        self.last_line = passage.lines[-1].number
        if self.fatal and self.last_line - self.fatal.line > SURVIVED_LINES:
            self.worrying, self.fatal = self.fatal, None
        for line, after in itertools.zip_longest(passage.lines, passage.lines[1:]):
            rank = _NCCL_RANK.search(line.body)
            if (
                rank
                and (process := _NCCL_PROCESS.search(line.body))
                and len(self._ranks) < MAX_KEPT
            ):
                own = int(rank[2]), int(rank[1])
                self._ranks[process[1]] = max(own, self._ranks.get(process[1], own))
            if line.number in known:
                continue
            if "NCCL WARN" in line.body:
                # Wrapping can put the words that Muster knows on the next line.
                if not (after and after.number in known and "NCCL" not in after.body):
                    self._warn(Seen.of(file, line))
            elif (not self.fatal or _WRAPPER.search(self.fatal.text)) and _FATAL.search(line.body):
                if line.number in caught or self.last_line - line.number > SURVIVED_LINES:
                    if not self.worrying or HEADING in self.worrying.text:
                        self.worrying = Seen.of(file, line)
                else:
                    self.fatal = _with_message(Seen.of(file, line), after)
            elif not self.worrying and _WORRYING.search(line.body):
                self.worrying = Seen.of(file, line)

    def fatal_before(self, seen: Seen | None) -> bool:
        return self.fatal is not None and (seen is None or self.fatal.line < seen.line)

    def _warn(self, seen: Seen) -> None:
        process = _NCCL_PROCESS.search(seen.text)
        if seen.rank is None and process and process[1] in self._ranks:
            seen = seen._replace(rank=self._ranks[process[1]][1])
        if len(self.warnings) < MAX_KEPT:
            self.warnings.append(seen)


def _with_message(seen: Seen, after: Line | None) -> Seen:
    """An exception's message can begin on the line after its name."""
    if after and seen.text.endswith(":"):
        return seen._replace(text=f"{seen.text} {after.body.strip()}"[:MAX_QUOTE])
    return seen


def nccl_warning(warnings: Sequence[Seen]) -> Finding:
    first = warnings[0]
    speaker = who([first.rank])
    if first.rank is None and (process := _NCCL_PROCESS.search(first.text)):
        speaker = f"device {process[2]} of {process[1].partition(':')[0]}"
    words = first.text.partition("NCCL WARN")[2].strip()[:200]
    summary = f"NCCL warned on {speaker}, of something that Muster does not know: {words}"
    ranks = known_ranks([first.rank])
    return finding("nccl-warning", WARNING, summary, ranks=ranks, evidence=quoted(warnings))


def first_error(files: Sequence[Unexplained]) -> Finding | None:
    fatal = next((file.fatal for file in files if file.fatal), None)
    first = fatal or next((file.worrying for file in files if file.worrying), None)
    if first is None:
        return None
    code, summary = "unrecognised", f"Muster does not know this error: {first.text[:200]}"
    remedy = "Start from this line. If the log is an excerpt, give the whole of it."
    usual = recognising.usual_cause(first.text)
    if fatal and (known := recognising.of_exception(first.text, first.text)):
        code, (summary, remedy) = known, recognising.words_for(known, [first.text])
    elif fatal and usual:
        code, remedy = usual.code, usual.remedy
        summary = f"{who([first.rank])} failed: {first.text[:200]}"
    elif usual:
        remedy = usual.remedy
    severity, ranks = ERROR if fatal else NOTE, known_ranks([first.rank])
    return finding(code, severity, summary, remedy=remedy, ranks=ranks, evidence=[str(first)])
