"""Looking at a thread's stack many times a step, from another thread.

No signal is used, since one would cut the script's system calls short. The sampler therefore needs
the GIL, and two things keep that from biasing it. Python code is made to give the GIL up at once.
A native call that holds it cannot be, but the sampler gets it as the call returns, on the same
line, and the sample then counts for all the time that has passed.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
import time
from types import CodeType, FrameType
from typing import Any, Callable, Iterator

from ..main_thread import clean, is_installed
from . import LOOK_S, bytecode

INTERVAL_US = 2000
# A long profile is sampled more thinly, so that its size grows only with the logarithm.
DENSE_SAMPLES = 3000
SWITCH_S = 0.0002
# A sample that is this late was kept waiting.
LATE_US = 1000
MAX_DEPTH = 160
MAX_STACKS = 4000

LOADER, PEERS, IDLE = "WAIT_LOADER", "WAIT_PEERS", "WAIT_IDLE"

_GOLDEN = 0.6180339887498949
_SENTINEL = os.path.dirname(os.path.dirname(__file__))
EPOCH_NS = time.time_ns() - time.monotonic_ns()
# The script's own switch interval, while ours stands in for it.
_switch_s: list[float] = []


def now_us() -> int:
    """Unix time, as torch's profiler gives it, that never jumps."""
    return (EPOCH_NS + time.monotonic_ns()) // 1000


def walk(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Timeline:
    """The fields are those of Timeline in profile.proto."""

    def __init__(self) -> None:
        self.until_us = now_us()
        self._news: dict[str, Any] = {**_no_news(), "began_us": self.until_us}
        self._stacks: dict[object, int] = {}
        self._frames: dict[tuple[str, int, str], int] = {}
        # Hashing code is slow, so it is known by its id, which it keeps while it is held here.
        self._codes: dict[int, CodeType] = {}
        self._latest = 0

    def number(self, frames: list[FrameType], wait: str, late: bool) -> int:
        places = [(frame.f_code, frame.f_lasti) for frame in frames]
        if len(places) > MAX_DEPTH:
            del places[MAX_DEPTH // 2 : -MAX_DEPTH // 2]
        key = wait, late, *[(id(code), offset) for code, offset in places]
        if key not in self._stacks:
            if len(self._stacks) >= MAX_STACKS:
                # A compiler's stacks are endless in their variety, but not the way into it.
                return self.number(frames[len(frames) // 4 + 1 :], wait, late) if frames else 0
            self._stacks[key] = len(self._stacks)
            self._codes.update((id(code), code) for code, _ in places)
            self._news["stacks"].append(self._describe(places, wait, late))
        return self._stacks[key]

    def _describe(self, places: list[bytecode.Place], wait: str, late: bool) -> dict[str, Any]:
        places, callee = bytecode.where_time_went(places, late)
        if places and places[0][0].co_filename.startswith(_SENTINEL):
            callee = ""
        numbers = []
        for code, offset in reversed(places):
            if not code.co_filename.startswith(_SENTINEL):
                frame = clean(code.co_filename[-400:]), bytecode.line_of(code, offset), code.co_name
                if frame not in self._frames:
                    self._frames[frame] = len(self._frames)
                    self._news["frames"].append(dict(zip(("file", "line", "function"), frame)))
                    self._news["sources"].append(_source(code.co_filename, frame[1]))
                numbers.append(self._frames[frame])
        return {"frames": numbers, "callee": callee, "wait": wait or "WAIT_NONE"}

    def add(self, stack: int | None, until_us: int) -> None:
        """With no stack, the latest goes on."""
        seen, lasted = self._news["seen"], self._news["lasted_us"]
        self._latest = self._latest if stack is None else stack
        if not seen or seen[-1] != self._latest:
            seen.append(self._latest)
            lasted.append(0)
        lasted[-1] += until_us - self.until_us
        self.until_us = until_us

    def take(self) -> dict[str, Any]:
        """What is new. The parts make the whole when their lists are joined."""
        news, self._news = self._news, _no_news()
        return news


def _source(file: str, line: int) -> str:
    return "" if is_installed(file) else clean(linecache.getline(file, line).strip()[:120])


def _no_news() -> dict[str, Any]:
    return {"frames": [], "sources": [], "stacks": [], "seen": [], "lasted_us": []}


def sample(
    timeline: Timeline,
    look: Callable[[], tuple[list[FrameType], str]],
    goes_on: Callable[[], bool],
) -> None:
    """`look` gives a stack and what it waits for. `goes_on` is asked now and then."""
    began = asked = timeline.until_us
    count = 0
    with _quick_switches():
        while True:
            count += 1
            # Uneven, so that no periodic work can fall in with it.
            interval = max(INTERVAL_US, (timeline.until_us - began) // DENSE_SAMPLES)
            due = timeline.until_us + int(interval * (0.5 + count * _GOLDEN % 1))
            # If this thread lost the GIL since the last sample, it has only now got it back.
            if (rest := due - now_us()) > 0:
                time.sleep(rest / 1e6)
            at = now_us()
            late = at - due > LATE_US
            stack = timeline.number(*look(), late)
            if late:  # what held the GIL began at some time before the sample was due
                timeline.add(None, (timeline.until_us + due) // 2)
            timeline.add(stack, at)
            if at - asked >= LOOK_S * 1e6:
                asked = at
                if not goes_on():
                    return


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    _switch_s.append(sys.getswitchinterval())
    sys.setswitchinterval(SWITCH_S)
    try:
        yield
    finally:
        _restore_switches()


def _restore_switches() -> None:
    if _switch_s:
        before = _switch_s.pop()
        if abs(sys.getswitchinterval() - SWITCH_S) < 2e-6:  # or the script has set its own
            sys.setswitchinterval(before + 5e-7)  # it is cut to whole microseconds


os.register_at_fork(after_in_child=_restore_switches)
