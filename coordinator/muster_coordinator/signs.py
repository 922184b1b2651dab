"""Recognising the table's failures, and Python tracebacks, in a process's output."""

import functools
import re

from muster_coordinator.codes import CODES, CONSEQUENCES
from muster_proto.finding_pb2 import Frame
from muster_proto.watch_pb2 import Failure

MAX_LINE = 2000

_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r'\s+File "(.+)", line (\d{1,9})(?:, in (.+))?')


@functools.cache
def _signs() -> dict[str, re.Pattern[str]]:
    return {name: re.compile("|".join(code.signs)) for name, code in CODES.items() if code.signs}


def recognise(output: str) -> dict[str, str]:
    """The first line that shows each code, causes first. Symptoms only if there is no cause."""
    lines = [line[:MAX_LINE] for line in output.splitlines()]
    found = {}
    for code, sign in _signs().items():
        if line := next(filter(sign.search, lines), None):
            found[code] = line.strip()
    return {code: line for code, line in found.items() if not CODES[code].symptom} or found


def is_consequence(message: str) -> bool:
    return re.search("|".join(CONSEQUENCES), message[:MAX_LINE]) is not None


def tracebacks(output: str) -> list[Failure]:
    """Each whole traceback in the output, whatever prefix its lines carry."""
    lines = output.splitlines()
    failures = []
    for start, first in enumerate(lines):
        if not first.endswith(_TRACEBACK):
            continue
        prefix = first.removesuffix(_TRACEBACK)
        failure, kept = Failure(), [_TRACEBACK]
        for line in lines[start + 1 :]:
            if not line.startswith(prefix):
                continue  # another rank's
            line = line.removeprefix(prefix)
            kept.append(line)
            if frame := _FRAME.fullmatch(line):
                failure.frames.append(Frame(file=frame[1], line=int(frame[2]), function=frame[3]))
            elif line[:1].strip():
                failure.message, failure.traceback = line[:MAX_LINE], "\n".join(kept)
                failures.append(failure)
                break
    return failures
