"""Losses and gradient norms that turned NaN for good, and loss scales that only fell."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from muster_analysis.diagnose.seen import MAX_KEPT, Seen, known_ranks
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.lines import Text
from muster_proto.finding_pb2 import Finding

# In float16, a few norms in a row overflow whenever the loss scale is being found.
BAD_NORMS = 3
# So many finite losses show that training went on.
GOOD_LOSSES = 10
LANDMARKS = dict.fromkeys(("loss': nan", "loss: nan", "loss=nan", "loss nan"), 1)

_VALUE = re.compile(
    r"(?P<name>loss|grad[_ ]?norm|gnorm)['\"]?\s{0,3}[:=]?\s{0,8}(?:tensor\(|['\"])?"
    r"(?:(?P<bad>-?(?:nan|inf))\b|-?\d)",
    re.IGNORECASE,
)
# An evaluation over nothing is NaN too, and the best loss starts at infinity.
_NOT_TRAINING = re.compile(r"(?:val|valid|validation|eval|test|best|min)[\w/]{0,12}[ _/.]$", re.I)
_STEP = re.compile(r"\b(step|iter(?:ation)?|epoch)['\"]?[:= ]{1,10}['\[]?(\d[\d.]{0,12})", re.I)
_SCALE = re.compile(r"(?:reducing (?:loss scale )?to|setting loss scale to:) (\d[\d.e+-]{0,24})")
_NEXT_TO_NOTHING = re.compile(r"(?:0(?:\.\d+)?|1(?:\.0*)?|\d(?:\.\d+)?e-\d+)\.?")


@dataclass
class Losses:
    # For each rank's loss and norm: the first of the bad values that end the log, and their count.
    bad: dict[tuple[int | None, str], tuple[Seen, int]] = field(default_factory=dict)
    spent_scale: Seen | None = None
    _read_to: int = 0
    _good_lines: deque[int] = field(default_factory=lambda: deque(maxlen=GOOD_LOSSES))

    def follow(self, line: int) -> bool:
        """Whether the log goes on with finite losses after this line."""
        return len(self._good_lines) == GOOD_LOSSES and self._good_lines[0] > line

    def read(self, passage: Text, file: str) -> None:
        for line in passage.lines:
            if line.number <= self._read_to:
                continue
            if scale := _SCALE.search(line.body):
                spent = _NEXT_TO_NOTHING.fullmatch(scale[1])
                self.spent_scale = Seen.of(file, line) if spent else None
            # A line's first loss is the whole, and the rest are its parts.
            values: dict[str, bool] = {}
            for match in _VALUE.finditer(line.body):
                if not _NOT_TRAINING.search(line.body, max(match.start() - 24, 0), match.start()):
                    name = "loss" if match["name"].lower() == "loss" else "gradient norm"
                    values.setdefault(name, bool(match["bad"]))
            if values.get("loss") is False:
                self._good_lines.append(line.number)
            for name, is_bad in values.items():
                if not is_bad:
                    self.bad.pop((line.rank, name), None)
                elif len(self.bad) < MAX_KEPT:
                    first, count = self.bad.get((line.rank, name), (Seen.of(file, line), 0))
                    self.bad[line.rank, name] = first, count + 1
        self._read_to = passage.lines[-1].number

    def findings(self) -> Iterator[Finding]:
        lasting = [
            (seen, name)
            for (_, name), (seen, count) in self.bad.items()
            if name == "loss" or count >= BAD_NORMS
        ]
        if lasting:
            first, name = min(lasting, key=lambda item: item[0].line)
            step = _STEP.search(first.text)
            when = f"{step[1].lower()} {step[2].rstrip('.')}" if step else f"line {first.line}"
            yield finding(
                "loss-not-finite",
                WARNING,
                f"the {name} is NaN or infinite from {when} on",
                remedy=KNOWN_FAILURES["loss-not-finite"].remedy,
                ranks=known_ranks([first.rank]),
                evidence=[str(first)],
            )
        if self.spent_scale:
            summary = "gradients overflowed until the loss scale had fallen to 1 or less"
            yield finding("steps-skipped", WARNING, summary, evidence=[str(self.spent_scale)])
