"""Recognising the known failures, and Python tracebacks, in a process's output."""

import enum
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from muster_analysis.findings.kinds import UsualCause, Variant
from muster_analysis.findings.known.usual_causes import USUAL_CAUSES
from muster_analysis.findings.known_failures import CONSEQUENCES, KNOWN_FAILURES
from muster_analysis.findings.lines import MAX_LINE, MAX_QUOTE, Found, Text, phrase, squeezed
from muster_analysis.findings.tracebacks import read_tracebacks
from muster_proto.watch_pb2 import Failure

# As in a traceback's line of source: `if "CUDA out of memory" in str(error):`.
_ONLY_MENTIONED = re.compile(r"""\.?["'](?:not)?in(?:str\(|repr\(|e\b|err|exc|msg|message)""")
_PATH = re.compile(r"(?:device|exceeded): '([^']{1,200})'")
_ASSERTION = re.compile(r"Assertion [`'\"]?(.{1,160}?)[`']? failed")


class Weight(enum.Enum):
    """Which of a row's lists a pattern is in."""

    PATTERN = enum.auto()
    FALLBACK = enum.auto()
    HINT = enum.auto()


class Sighting(NamedTuple):
    code: str
    found: Found
    weight: Weight


def sightings(text: Text) -> Iterator[Sighting]:
    """Every match in the text, in the table's order. Words that show one code show no other."""
    claimed: set[int] = set()
    for name, row in KNOWN_FAILURES.items():
        for weight, patterns in zip(Weight, (row.patterns, row.fallbacks, row.hints), strict=True):
            for found in (found for pattern in patterns for found in text.find(pattern)):
                span = range(*found.match.span())
                if (
                    claimed.isdisjoint(span)
                    and not _ONLY_MENTIONED.match(found.match.string, span.stop)
                    and not (row.unless and _holds(text.quote(found), row.unless))
                ):
                    claimed.update(span)
                    yield Sighting(name, found, weight)


def recognise(output: str, traceback: str = "") -> dict[str, str]:
    """The first line that shows each code, causes first. Symptoms only if there is no cause.

    With a `traceback`, the output is the message of its exception.
    """
    text = Text(output)
    seen = sorted(sightings(text), key=lambda seen: seen.found.match.start(), reverse=True)
    first = {code: found for code, found, weight in seen if weight is Weight.PATTERN}
    lines = {code: text.quote(found) for code, found in first.items()}
    if traceback and (code := of_exception(output, traceback)):
        lines.setdefault(code, output.partition("\n")[0][:MAX_QUOTE])
    lines = lines or {
        code: text.quote(at) for code, at, weight in seen if weight is Weight.FALLBACK
    }
    lines = {code: lines[code] for code in without_followers(lines)}
    return {code: line for code, line in lines.items() if not KNOWN_FAILURES[code].symptom} or lines


def without_followers(codes: Collection[str]) -> list[str]:
    """In the table's order, without those that another of them brings about."""
    return [
        code
        for code, row in KNOWN_FAILURES.items()
        if code in codes and not any(cause in codes for cause in row.follows)
    ]


def of_exception(message: str, traceback: str) -> str:
    """The code that an exception has because of the code that raised it, if any."""
    headline = message.partition("\n")[0][:MAX_LINE]
    for code, row in KNOWN_FAILURES.items():
        for raised in row.raised:
            if re.search(raised.message, headline) and re.search(raised.under, traceback):
                return code
    return ""


def lines_of(code: str, output: str) -> list[str]:
    text = Text(output)
    return [text.quote(seen.found) for seen in sightings(text) if seen.code == code]


def words_for(code: str, lines: Sequence[str]) -> tuple[str, str]:
    """The meaning and the remedy of a known failure, as exact as its lines allow."""
    row, lines = KNOWN_FAILURES[code], list(dict.fromkeys(lines))
    fitting = (v for v in row.variants if any(_holds(line, v.pattern) for line in lines))
    _, meaning, remedy = next(fitting, Variant("", row.meaning))
    if detail := {"device-assert": _ASSERTION, "disk-full": _PATH}.get(code):
        meaning += next((f" (`{match[1]}`)" for match in map(detail.search, lines) if match), "")
    return meaning, remedy or row.remedy


def usual_cause(message: str) -> UsualCause | None:
    message = message[:MAX_LINE]
    return next((usual for usual in USUAL_CAUSES if _holds(message, usual.pattern)), None)


def advice(message: str) -> str:
    """The remedy for a crash that no known failure explains, if its message suggests one."""
    usual = usual_cause(message)
    return usual.remedy if usual else ""


def blamed(found: Found, rank: int | None) -> list[int]:
    """The ranks that a message from `rank` names as being at fault."""
    parts = found.match.groupdict()
    named = [int(number) for number in re.findall(r"\d{1,6}", parts.get("blamed") or "")]
    if "key" not in parts:
        return named
    # NCCL's set-up counts within a group, or within the pair that the key names. Those numbers
    # are the job's only if the speaker's own is.
    if pair := re.fullmatch(r"(\d{1,6}):(\d{1,6})", parts["key"]):
        return [int(pair[1])] if rank == int(pair[2]) else []
    return named if rank in (None, int(parts["own"])) else []


def blamed_in(output: str, rank: int) -> list[int]:
    return sorted({r for seen in sightings(Text(output)) for r in blamed(seen.found, rank)})


def _holds(line: str, pattern: str) -> bool:
    return bool(phrase(pattern).search(squeezed(line)))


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
