"""Output as lines, rid of what terminals, launchers and mail put around them."""

import bisect
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from muster_proto.util.text import printable

# A longer line is cut up, and then reads as if it had been wrapped.
MAX_LINE = 2000
MAX_QUOTE = 400

# Colours and underlines, also where a paste has lost the escape character or spelt it out.
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\x1b|\\u001b|\\033|#033|\\e|\u241b|\ufffd)?\[\d[\d;]{0,15}m")
_TYPOGRAPHY = [
    (re.compile("[\u00a0\u2000-\u200a\u202f\u3000]"), " "),
    (re.compile("[\x00\u200b-\u200f\u2060\ufeff]"), ""),
    (re.compile("[\u2018\u2019]"), "'"),
    (re.compile("[\u201c\u201d]"), '"'),
    (re.compile("[\u2010-\u2013\u2212]"), "-"),
]
_PREFIX = re.compile(
    r"""
      \ {0,3}>\ ?                                             # mail
    | \ *(?P<speaker>
          \[rank(?P<rank>\d{1,6})\]:\ ?                       # torch
        | \[\d+,(?P<mpi>\d{1,6})\]<std(?:out|err)>:           # mpirun --tag-output
        | \[[a-z_]+(?P<local>\d{1,3})\]:                      # torchrun --tee
        | \d{1,5}:(?:\ |$)                                    # srun --label
        | [a-z][\w.-]{0,60}\d(?::|\ +\|)(?:\ |$)              # pdsh, docker compose
        | \([\w.]+\ pid=\d+[^)]{0,40}\)\ ?                    # Ray
      )
    | (?P<time>
          \[?(?:\d{4}[-/]\d\d[-/]\d\d[T\ ]|[A-Z][a-z]{2}\ +\d\d?\ )?\d\d:\d\d:\d\d(?:[.,]\d+)?
          (?:Z|[+-]\d\d:?\d\d)?\]?:?\ ?(?:std(?:out|err)\ [FP]\ )?
        | \[\ *\d+\.\d{6}\]\ ?                                # dmesg
      )
    """,
    re.VERBOSE,
)
# Where a rank's line begins behind a progress bar, or behind a prefix unknown here.
_RANK_TAG = re.compile(r"(?:\[[a-z_]+\d+\]:)?\[rank\d{1,6}\]:")
_BOTH_RANKS = re.compile(r"\[[a-z_]+(\d{1,3})\]:\[rank(\d{1,6})\]:")
_NAMED_RANK = re.compile(r"\[(?:PG [^\]]{0,80})?Rank (\d{1,6})\]")
# NCCL's, glog's and the kernel's messages, which never continue the line before.
_NEW_MESSAGE = re.compile(r"\s*(?:[\w.-]{1,80}:\d+:\d+ \[|\[?[EWI]\d{3,4} \d|NVRM: )")


class Line(NamedTuple):
    # As an editor counts, so that the redrawings of a progress bar share one.
    number: int
    # Without its prefixes.
    body: str
    # The prefixes that tell one process from another.
    speaker: str
    rank: int | None
    timed: bool

    @property
    def begins_message(self) -> bool:
        return bool(_NEW_MESSAGE.match(self.body))


class Found(NamedTuple):
    match: re.Match[str]
    line: Line


def squeezed(text: str) -> str:
    return "".join(text.split())


@functools.cache
def phrase(pattern: str) -> re.Pattern[str]:
    r"""A regular expression for text that may have been wrapped anywhere.

    It is matched against text without white space, so its own spaces are only for the reader.
    `.*` reaches 200 characters, and `\b` means that a number ends here.
    """
    return re.compile(pattern.replace(" ", "").replace(".*", ".{0,200}?").replace(r"\b", r"(?!\d)"))


class Text:
    """Consecutive lines of one file."""

    def __init__(self, raw: str, first_line: int = 1) -> None:
        self.lines = list(_lines(raw, first_line))
        self._starts: list[int] = []
        parts, length = [], 0
        width = max((len(line.body) for line in self.lines), default=0)
        for place, line in enumerate(self.lines):
            wrapped = place > 0 and _continues(self.lines[place - 1], line, width)
            part = squeezed(line.body) if wrapped else "\n" + squeezed(line.body)
            self._starts.append(length + (not wrapped))
            parts.append(part)
            length += len(part)
        self._messages = "".join(parts)

    @functools.cached_property
    def plain(self) -> str:
        """The lines without their prefixes."""
        return "\n".join(line.body for line in self.lines)

    def find(self, pattern: str) -> Iterator[Found]:
        """Each match of a phrase, with the line on which it begins."""
        for match in phrase(pattern).finditer(self._messages):
            yield Found(match, self.lines[self._place(match.start())])

    def quote(self, found: Found) -> str:
        """The lines that hold a match, or their part around it if they are long."""
        first, last = self._place(found.match.start()), self._place(found.match.end() - 1)
        whole = " ".join(line.body.strip() for line in self.lines[first : last + 1])
        if len(whole) <= MAX_QUOTE:
            return whole
        visible = [place for place, character in enumerate(whole) if not character.isspace()]
        start = max(visible[found.match.start() - self._starts[first]] - MAX_QUOTE // 4, 0)
        end = start + MAX_QUOTE
        return ("..." if start else "") + whole[start:end] + ("..." if whole[end:] else "")

    def _place(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1


def _continues(before: Line, line: Line, width: int) -> bool:
    if line.timed or line.speaker not in ("", before.speaker) or line.begins_message:
        return False
    # Two numbers must not become one, unless the first ran into the edge of the screen.
    return len(before.body) == width or not (before.body[-1].isdigit() and line.body[0].isdigit())


def _lines(raw: str, first_line: int) -> Iterator[Line]:
    raw = _COLOUR.sub("", raw)
    if not raw.isascii() or "\0" in raw:
        for pattern, plain in _TYPOGRAPHY:
            raw = pattern.sub(plain, raw)
    both = _BOTH_RANKS.search(raw)
    first_rank = max(int(both[2]) - int(both[1]), 0) if both else 0
    for number, row in enumerate(raw.split("\n" if "\n" in raw else "\r"), first_line):
        for drawn in [row] if row.isprintable() else printable(row).split("\n"):
            yield from _split(number, drawn, first_rank)


def _split(number: int, row: str, first_rank: int) -> Iterator[Line]:
    start = 0
    while start < len(row):
        speaker, rank, timed = "", None, False
        while prefix := _PREFIX.match(row, start):
            start = prefix.end()
            speaker = (speaker + (prefix["speaker"] or "").strip())[-MAX_QUOTE:]
            timed = timed or bool(prefix["time"])
            if own := prefix["rank"] or prefix["mpi"]:
                rank = int(own)
            elif prefix["local"] and rank is None:
                rank = first_rank + int(prefix["local"])
        tag = _RANK_TAG.search(row, start + 1)
        end = tag.start() if tag else len(row)
        if rank is None and (named := _NAMED_RANK.search(row, start, end)):
            rank = int(named[1])
        while start < end:
            cut = min(start + MAX_LINE, end)
            if cut < end:
                cut = row.rfind(" ", start + MAX_LINE // 2, cut) + 1 or cut
            if not row[start:cut].isspace():
                yield Line(number, row[start:cut], speaker, rank, timed)
            start, timed = cut, False
