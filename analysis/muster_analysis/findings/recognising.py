"""Recognising the known failures, and Python tracebacks, in a process's output."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from muster_analysis.findings.known_failures import CONSEQUENCES, KNOWN_FAILURES
from muster_analysis.findings.lines import Found, Text, phrase, squeezed
from muster_analysis.findings.tracebacks import read_tracebacks
from muster_proto.watch_pb2 import Failure

# As in a traceback's line of source: `if "CUDA out of memory" in str(error):`.
_ONLY_MENTIONED = re.compile(r"""\.?["'](?:not)?in(?:str\(|repr\(|e\b|err|exc|msg|message)""")


class Sighting(NamedTuple):
    code: str
    found: Found
    hint: bool


def sightings(text: Text) -> Iterator[Sighting]:
    """Every match in the text, in the table's order. Words that show one code show no other."""
    claimed: set[int] = set()
    for name, row in KNOWN_FAILURES.items():
        for pattern in (*row.patterns, *row.hints):
            for found in text.find(pattern):
                span = range(*found.match.span())
                if claimed.isdisjoint(span) and not _ONLY_MENTIONED.match(
                    found.match.string, span.stop
                ):
                    claimed.update(span)
                    yield Sighting(name, found, pattern in row.hints)


def recognise(output: str) -> dict[str, str]:
    """The first line that shows each code, causes first. Symptoms only if there is no cause."""
    text = Text(output)
    first: dict[str, Found] = {}
    for code, found, hint in sorted(sightings(text), key=lambda seen: seen.found.match.start()):
        if not hint:
            first.setdefault(code, found)
    lines = {code: text.quote(first[code]) for code in KNOWN_FAILURES if code in first}
    return {code: line for code, line in lines.items() if not KNOWN_FAILURES[code].symptom} or lines


def of_signal(number: int) -> str:
    """The code of what a death by this signal most often means, if anything."""
    return next((code for code, row in KNOWN_FAILURES.items() if row.signal == number), "")


def is_consequence(message: str) -> bool:
    message = squeezed(message)
    return any(phrase(pattern).search(message) for pattern in CONSEQUENCES)


def tracebacks(output: str) -> list[Failure]:
    """Each whole traceback in the output, whatever prefix its lines carry.

    Left out are those that Python printed and went on from, such as a thread's or a destructor's.
    """
    return [
        Failure(message=found.message, traceback="\n".join(found.lines), frames=found.frames)
        for found in read_tracebacks(Text(output).lines)
        if found.message and not found.ignored
    ]
