"""Which of the user's lines made each node of the backward pass.

Autograd numbers its nodes as the forward pass makes them, and torch's profiler gives each node's
number as it runs. So it is enough to read the count whenever the user's line changes.
"""

from __future__ import annotations

import bisect
import collections
import sys
from types import CodeType, FrameType
from typing import Any, Iterable

from ..audit import hooks, places
from ..main_thread import clean
from . import sampler

NODE = "autograd::engine::evaluate_function: "
# A step that is all Python would be slowed for long, and has little to gain from this.
MAX_LINES = 500_000
MAX_ORIGINS = 400


class Origins:
    """Traces the user's lines on the thread that starts it, as a debugger does."""

    def __init__(self, torch: Any) -> None:
        self._count = torch._C._autograd._get_sequence_nr
        # From each of these numbers up to the next, the nodes are of one line.
        self._numbers: list[int] = [self._count()]
        self._lines: list[tuple[CodeType, int] | None] = []
        self._line: tuple[CodeType, int] | None = None
        self._left = MAX_LINES

    def start(self) -> None:
        if sys.gettrace() is None:
            for function in (Origins._called, Origins._moved, _users_line, places.is_users):
                hooks.skip_frame(function.__code__)
            self._line = _users_line(sys._getframe())
            for frame in sampler.walk(sys._getframe(1)):
                frame.f_trace = self._called(frame, "call", None)
            sys.settrace(self._called)

    def stop(self) -> None:
        self._left = 0
        if sys.gettrace() == self._called:
            sys.settrace(None)
            for frame in sampler.walk(sys._getframe(1)):
                frame.f_trace = None

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        return self._moved if places.is_users(frame.f_code.co_filename) else None

    def _moved(self, frame: FrameType, event: str, _: object) -> Any:
        if self._left <= 0:
            self.stop()
            return None
        self._left -= 1
        if (number := self._count()) > self._numbers[-1]:
            self._numbers.append(number)
            self._lines.append(self._line)
        returns = event == "return"
        self._line = _users_line(frame.f_back) if returns else (frame.f_code, frame.f_lineno)
        return self._moved

    def describe(self, events: Iterable[Any]) -> list[dict[str, Any]]:
        """The fields of each BackwardOrigin in profile.proto, from the traced step's events."""
        lengths: dict[tuple[tuple[CodeType, int] | None, str], int] = collections.Counter()
        for event in events:
            if event.name().startswith(NODE):
                after = bisect.bisect_right(self._numbers, event.sequence_nr())
                line = self._lines[after - 1] if 0 < after <= len(self._lines) else None
                lengths[line, event.name()[len(NODE) :]] += event.duration_ns()
        costliest = sorted(lengths.items(), key=lambda item: -item[1])[:MAX_ORIGINS]
        return [
            {"node": clean(node[:100]), "duration_ns": length, **(_where(*line) if line else {})}
            for (line, node), length in costliest
        ]


def _users_line(frame: FrameType | None) -> tuple[CodeType, int] | None:
    while frame and not places.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code, frame.f_lineno) if frame else None


def _where(code: CodeType, line: int) -> dict[str, Any]:
    at = dict(places.describe((code.co_filename, line)), function=code.co_name)
    return {"at": at, "source": sampler.source_of(code.co_filename, line or 0)}
