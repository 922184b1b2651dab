"""Picking the passages worth reading from a file of any size, in constant memory.

Python cannot look at every line of a gigabyte in a minute. So the file passes by in pages, and
only these are read: the first, the last, and those that hold a landmark, with their neighbours.
A landmark that keeps recurring is given up, since its thousandth copy says nothing new.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from muster_analysis.findings.lines import Text, phrase
from muster_proto.util.decoding import OF_LOGS, decode_stream

PAGE = 64 << 10
FIRST_PAGES, LAST_PAGES = 8, 16
PASSAGE_PAGES = 8
# More than any phrase spans, so that none is lost between two pages.
OVERLAP = 1024

_WORD = 8
_BLANK = b" \t\n\r\v\f"
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")


@dataclass
class _Page:
    data: bytes
    first_line: int
    kept: bool


def passages(chunks: Iterable[bytes], landmarks: Mapping[str, int]) -> Iterator[Text]:
    """`landmarks` gives, for each phrase, the most pages to keep for its sake."""
    run: list[_Page] = []
    for page in _judged(_pages(chunks), _Landmarks(landmarks)):
        if run and (not page.kept or len(run) == PASSAGE_PAGES):
            yield _text(run)
            # One page again, so that a table or a traceback at the cut is seen whole.
            run = run[-1:] if page.kept else []
        if page.kept:
            run.append(page)
    if run:
        yield _text(run)


def _text(run: list[_Page]) -> Text:
    return Text(b"".join(page.data for page in run).decode(errors="replace"), run[0].first_line)


def _judged(pages: Iterable[bytes], landmarks: "_Landmarks") -> Iterator[_Page]:
    waiting: deque[_Page] = deque()
    line, keep_until = 1, FIRST_PAGES - 1
    for place, data in enumerate(pages):
        if landmarks.on(data):
            keep_until = max(keep_until, place + 1)
            if waiting:
                waiting[-1].kept = True
        waiting.append(_Page(data, line, place <= keep_until))
        line += data.count(b"\n")
        if len(waiting) > LAST_PAGES:
            yield waiting.popleft()
    for page in waiting:
        page.kept = True
        yield page


def _pages(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """UTF-8 without NULs: crashes leave runs of them, and UTF-16 without its mark is half NULs."""
    pages = decode_stream(_regrouped(chunks), OF_LOGS)
    return (page.encode().replace(b"\0", b"") for page in pages)


def _regrouped(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        rest += chunk
        whole = len(rest) - len(rest) % PAGE
        yield from (rest[start : start + PAGE] for start in range(0, whole, PAGE))
        rest = rest[whole:]
    if rest:
        yield rest


class _Landmarks:
    """Searches for many phrases at about the cost of a few.

    Each phrase has a clue: literal text that every match holds. Wherever a clue of 15 bytes or
    more lies, it covers one of the page's aligned 8-byte words, so a single set intersection
    rules out nearly all of those. Only shorter clues are searched for one by one.
    """

    def __init__(self, budgets: Mapping[str, int]) -> None:
        self._budgets = dict(budgets)
        self._patterns = {name: re.compile(phrase(name).pattern.encode()) for name in budgets}
        self._phrases: dict[bytes, list[str]] = {}
        for name in budgets:
            self._phrases.setdefault(clue_of(name), []).append(name)
        self._short = {clue for clue in self._phrases if len(clue) < 2 * _WORD - 1}
        self._clues: dict[int, set[bytes]] = {}
        for clue in self._phrases.keys() - self._short:
            for start in range(_WORD):
                self._clues.setdefault(_words(clue[start:])[0], set()).add(clue)
        self._words = frozenset(self._clues)
        self._before = b""

    def on(self, page: bytes) -> bool:
        page = self._before + page
        self._before = page[-OVERLAP:]
        if b"\x1b" in page:
            page = _COLOUR.sub(b"", page)
        page = page.translate(None, _BLANK)
        words = self._words.intersection(_words(page))
        likely = self._short.union(*(self._clues[word] for word in words))
        found = False
        for clue in likely:
            wanted = [name for name in self._phrases[clue] if self._budgets[name]]
            if wanted and (first := page.find(clue)) >= 0:
                start, end = max(first - OVERLAP, 0), page.rfind(clue) + OVERLAP
                for name in wanted:
                    if self._patterns[name].search(page, start, end):
                        self._budgets[name] -= 1
                        found = True
        return found


def _words(data: bytes) -> memoryview:
    return memoryview(data)[: len(data) - len(data) % _WORD].cast("Q")


def clue_of(pattern: str) -> bytes:
    """The longest text that every match of a phrase holds."""
    tokens = re.findall(r"\\.|\[(?:\\.|[^\]])+\]|\{[\d,]+\}|.", pattern.replace(" ", ""))
    runs, depth = [""], 0
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            raise ValueError(f"{pattern!r} has no text that every match holds; split it in two")
        if token[0] in "?*{":
            runs[-1] = runs[-1][:-1]
        if depth or token[0] in "?*{+).[^$" or (token[0] == "\\" and token[1].isalpha()):
            runs.append("")
        else:
            runs[-1] += token[-1]
    return max(runs, key=len).encode()
