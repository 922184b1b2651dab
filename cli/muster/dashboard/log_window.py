"""The last lines of an output, or the last that match, with each progress bar as one line."""

import itertools
import re
from typing import NamedTuple

from muster.runs.tail import drawn_over
from muster_proto.util import text
from muster_worker.shim.logfile import Chunk

MAX_LINES = 500
MAX_LINE_BYTES = 4000

# What stands before tqdm's percentage tells one bar from another.
_BAR = re.compile(r"(.{0,80}?) *\d{1,3}%\|")


class Line(NamedTuple):
    # It stays the same while the line is redrawn.
    key: int
    stream: int
    rank: int
    text: str


class _Writer:
    """One rank's stream."""

    def __init__(self, stream: int, rank: int, key: int) -> None:
        self.stream, self.rank = stream, rank
        # The line that it is in the middle of.
        self.unfinished, self.key = bytearray(), key
        # The keys of the bars since its last plain line, by their names.
        self.bars: dict[str, int] = {}

    def draw(self, data: bytes) -> None:
        drawn = drawn_over(self.unfinished, data)
        if len(drawn) > MAX_LINE_BYTES:
            drawn[MAX_LINE_BYTES:] = "…".encode() + b"\r" * drawn.endswith(b"\r")

    def line(self) -> tuple[Line, str | None]:
        """With its bar's name, if it is one. It then takes the place of that bar's last line."""
        words = text.printable(self.unfinished.rstrip(b"\r").decode(errors="replace"))
        name = bar[1] if (bar := _BAR.match(words)) else None
        key = self.key if name is None else self.bars.get(name, self.key)
        return Line(key, self.stream, self.rank, words), name


class LogWindow:
    def __init__(self, wanted: str = "") -> None:
        self._wanted = wanted.casefold()
        self._lines: dict[int, Line] = {}
        self._writers: dict[tuple[int, int], _Writer] = {}
        self._keys = itertools.count()
        # Earlier lines are left out.
        self.is_cut = False

    @property
    def lines(self) -> list[Line]:
        unfinished = (writer.line()[0] for writer in self._writers.values())
        shown = {line.key: line for line in unfinished if line.text.strip() and self._matches(line)}
        return list((self._lines | shown).values())[-MAX_LINES:]

    def skipped(self) -> None:
        """What comes next does not follow what came before."""
        self._lines, self._writers, self.is_cut = {}, {}, True

    def add(self, chunk: Chunk) -> None:
        if (writer := self._writers.get(chunk[:2])) is None:
            writer = self._writers[chunk[:2]] = _Writer(*chunk[:2], next(self._keys))
        whole, newline, rest = chunk.data.rpartition(b"\n")
        if newline:
            first, more, others = whole.partition(b"\n")
            for data in (first, *(self._worth_reading(others) if more else ())):
                writer.draw(data)
                self._end_line(writer)
        writer.draw(rest)

    def pieces(self, line: Line) -> list[str]:
        """Its text, in which every second piece is a match."""
        if not self._wanted:
            return [line.text]
        return re.split(f"({re.escape(self._wanted)})", line.text, flags=re.IGNORECASE)

    def _worth_reading(self, whole_lines: bytes) -> list[bytes]:
        if not self._wanted:
            lines = whole_lines.rsplit(b"\n", MAX_LINES)
        elif self._may_match(whole_lines):
            lines = [line for line in whole_lines.split(b"\n") if self._may_match(line)]
        else:
            lines = []
        self.is_cut |= len(lines) > MAX_LINES
        return lines[-MAX_LINES:]

    def _may_match(self, data: bytes) -> bool:
        return self._wanted in text.uncoloured(data.decode(errors="replace")).casefold()

    def _matches(self, line: Line) -> bool:
        return self._wanted in line.text.casefold()

    def _end_line(self, writer: _Writer) -> None:
        line, bar = writer.line()
        writer.unfinished, writer.key = bytearray(), next(self._keys)
        if bar is not None and len(writer.bars) < MAX_LINES:
            writer.bars[bar] = line.key
        elif line.text.strip():
            writer.bars.clear()
        elif writer.bars:
            return  # the newline by which a second bar gets a line of its own
        if self._matches(line):
            self._lines[line.key] = line
        if len(self._lines) > MAX_LINES:
            del self._lines[next(iter(self._lines))]
            self.is_cut = True
