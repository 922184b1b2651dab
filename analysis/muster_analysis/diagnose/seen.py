"""The lines of a saved file that matter, and how they are shown as evidence."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster_analysis.findings.lines import MAX_QUOTE, Line
from muster_proto.util import text

EVIDENCE_LINES = 3
# Enough of each kind of line to name every rank of a large job.
MAX_KEPT = 4096
# A log that runs on quietly for this many lines has survived an error.
SURVIVED_LINES = 500


class Seen(NamedTuple):
    file: str
    line: int
    rank: int | None
    text: str
    # The ranks that the message itself names as being at fault.
    blamed: tuple[int, ...] = ()

    @classmethod
    def of(cls, file: str, line: Line) -> "Seen":
        return cls(file, line.number, line.rank, line.body.strip()[:MAX_QUOTE])

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"[rank {self.rank}] "
        return f"{self.file}:{self.line}: {rank}{self.text}"


def quoted(lines: Sequence[Seen]) -> list[str]:
    """The first few, without the same message from every rank and every step."""
    files = list(dict.fromkeys(line.file for line in lines))
    distinct: dict[str, Seen] = {}
    for line in sorted(lines, key=lambda line: (files.index(line.file), line.line)):
        # Two GPUs that fell off the bus differ only in their addresses.
        shape = line.text if "NVRM" in line.text else re.sub(r"\d+", "", line.text)
        distinct.setdefault(shape, line)
    return [str(line) for line in distinct.values()][:EVIDENCE_LINES]


def known_ranks(ranks: Iterable[int | None]) -> list[int]:
    return sorted({rank for rank in ranks if rank is not None})


def who(ranks: Iterable[int | None]) -> str:
    known = known_ranks(ranks)
    return text.numbered("rank", known) if known else "a process"
