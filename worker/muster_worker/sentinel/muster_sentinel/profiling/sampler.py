"""Looking at a thread's stack many times a step, from another thread.

No signal is used, since one would cut the script's system calls short. The sampler therefore needs
the GIL, and two things keep that from biasing it. Python code is made to give the GIL up at once.
A native call that holds it cannot be, but the sampler gets it as the call returns, on the same
line, and the sample then counts for all the time that has passed.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import linecache
import os
import resource
import struct
import sys
import threading
import time
from types import CodeType, FrameType
from typing import Any, Callable, Dict, Iterator

from ..main_thread import clean, is_installed
from . import Witness, bytecode

INTERVAL_US = 2000
# A long profile is sampled more thinly, so that its size grows only with the logarithm.
DENSE_SAMPLES = 3000
CHORE_US = 25_000
# Python code that ends within this is missed, if what follows gives the GIL up by itself.
SWITCH_S = 0.00005
# A long hold empties the caches, and the sampler then needs longer before it is asked to let go.
# It takes this once such holds are so much of the time.
SLOW_SWITCH_S, HELD_SHARE = 0.0003, 0.1
# A sample that is this late was kept waiting.
LATE_US = 1000
# A thread that waits for the GIL wakes at each switch interval. One that waits for a core does not.
HELD_WAITS = 3
LONG_HOLD_US = 10_000
TURN_NS = 100_000
MAX_DEPTH = 160
MAX_STACKS = 4000

LOADER, PEERS, IDLE = "WAIT_LOADER", "WAIT_PEERS", "WAIT_IDLE"

# Where each frame of a stack was, innermost first.
Offsets = Dict[FrameType, int]

_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_PR_SET_TIMERSLACK = 29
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
    """A sample must be quick, or the sampled thread takes the GIL back in the middle of it.

    So a stack is only numbered when it is seen, and is put into words when it is taken.
    """

    def __init__(self) -> None:
        self.began_us = self.until_us = now_us()
        # Held while a sample is added.
        self.lock = threading.RLock()
        self._stacks: dict[object, int] = {}
        self._frames: dict[tuple[str, int, str], int] = {}
        # Hashing code is slow, so it is known by its id, which it keeps while it is held here.
        self._codes: dict[int, CodeType] = {}
        self._latest = 0
        # Since it was last taken.
        self._new_stacks: list[tuple[list[bytecode.Place], str, bool, dict[str, Any]]] = []
        self._seen: list[int] = []
        self._lasted_us: list[int] = []

    def number(self, frames: list[FrameType], wait: str, held: bool, offsets: Offsets) -> int:
        places = [(frame.f_code, offsets.get(frame, frame.f_lasti)) for frame in frames]
        if len(places) > MAX_DEPTH:
            del places[MAX_DEPTH // 2 : -MAX_DEPTH // 2]
        key = wait, held, *[(id(code), offset) for code, offset in places]
        if key not in self._stacks:
            if len(self._stacks) >= MAX_STACKS:
                # A compiler's stacks are endless in their variety, but not the way into it.
                outer = frames[len(frames) // 4 + 1 :]
                return self.number(outer, wait, held, offsets) if frames else self._latest
            self._stacks[key] = len(self._stacks)
            self._codes.update((id(code), code) for code, _ in places)
            names = frames[bytecode.is_entering(places)].f_globals if frames else {}
            self._new_stacks.append((places, wait, held, names))
        return self._stacks[key]

    def add(self, stack: int | None, until_us: int) -> None:
        """With no stack, the latest goes on."""
        self._latest = self._latest if stack is None else stack
        if self._seen[-1:] != [self._latest]:
            self._seen.append(self._latest)
            self._lasted_us.append(0)
        self._lasted_us[-1] += until_us - self.until_us
        self.until_us = until_us

    def take(self) -> dict[str, Any]:
        """What is new, as the fields of Timeline in profile.proto. Joined, the parts are whole."""
        with self.lock:
            known = len(self._frames)
            stacks = [self._describe(*stack) for stack in self._new_stacks]
            frames = list(itertools.islice(self._frames, known, None))
            news = {
                "began_us": self.began_us,
                "frames": [dict(zip(("file", "line", "function"), frame)) for frame in frames],
                "sources": [source_of(file, line) for file, line, _ in frames],
                "stacks": stacks,
                "seen": self._seen,
                "lasted_us": self._lasted_us,
            }
            self._new_stacks, self._seen, self._lasted_us = [], [], []
        return {field: value for field, value in news.items() if value}

    def _describe(
        self, places: list[bytecode.Place], wait: str, held: bool, names: dict[str, Any]
    ) -> dict[str, Any]:
        places, callee = bytecode.where_time_went(places, held, names)
        if places and places[0][0].co_filename.startswith(_SENTINEL):
            callee = ""
        frames = [
            (clean(code.co_filename[-400:]), bytecode.line_of(code, offset), code.co_name)
            for code, offset in reversed(places)
            if not code.co_filename.startswith(_SENTINEL)
        ]
        numbers = [self._frames.setdefault(frame, len(self._frames)) for frame in frames]
        return {"frames": numbers, "callee": callee, "wait": wait or "WAIT_NONE"}


def source_of(file: str, line: int) -> str:
    return "" if is_installed(file) else clean(linecache.getline(file, line).strip()[:120])


class Sampler:
    def __init__(
        self,
        timeline: Timeline,
        thread: Callable[[], threading.Thread],
        look: Callable[[list[FrameType]], tuple[list[FrameType], str]],
        interval_us: int = INTERVAL_US,
    ) -> None:
        """From the thread's stack, `look` gives the one to blame and what it waits for."""
        self._thread = thread
        self._timeline, self._look, self._interval_us = timeline, look, interval_us
        self._due = timeline.until_us
        self._count = self._held_us = 0
        # The stacks that were seen for certain to hold the GIL, and for how long they last did.
        self._holds: dict[int, int] = {}

    def run(self, *chores: Callable[[], object]) -> None:
        """Now and then it does the next of the chores, and it ends when one gives a false value.

        Each may make one system call. At a second, the sampled thread would get the GIL back
        before a native call that it had made meanwhile was seen.
        """
        turns, chored = itertools.cycle(chores), self._due
        _ask_for_short_turns()
        # Or each wait for the GIL would last 50 µs longer.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000), 0, 0, 0)
        Witness.sample = self._sample_if_overdue
        try:
            with _quick_switches():
                while True:
                    switches = _switches()
                    # If it lost the GIL since the last sample, it has only now got it back.
                    if (rest := self._due - now_us()) > 0:
                        time.sleep(rest / 1e6)
                    offsets = self._catch()
                    self._sample(offsets, _switches() - switches - 1 if rest > 0 else HELD_WAITS)
                    del offsets  # or the frames would keep the script's tensors alive
                    now = now_us()
                    if _switches_are_ours():
                        is_held = self._held_us > HELD_SHARE * (now - self._timeline.began_us)
                        sys.setswitchinterval(SLOW_SWITCH_S if is_held else SWITCH_S)
                    waited = now - chored
                    if waited >= CHORE_US and (now < self._due or waited >= 10 * CHORE_US):
                        chored = now
                        if not next(turns)():
                            return
        finally:
            Witness.sample = None

    def _sample_if_overdue(self) -> None:
        if now_us() - self._due > LATE_US and self._timeline.lock.acquire(blocking=False):
            with contextlib.suppress(Exception):  # the heartbeat must go on
                self._sample(self._catch(), HELD_WAITS)
            self._timeline.lock.release()

    def _catch(self) -> Offsets:
        """This comes before all else, since the thread soon asks for the GIL back and moves on."""
        frame, offsets = sys._current_frames().get(self._thread().ident or 0), {}
        while frame is not None:
            offsets[frame] = frame.f_lasti
            frame = frame.f_back
        return offsets

    def _sample(self, offsets: Offsets, waits: int) -> None:
        """`waits` is how often this thread has blocked since it was due."""
        with self._timeline.lock:
            timeline, at = self._timeline, now_us()
            late = at - self._due > LATE_US
            held = late and waits >= HELD_WAITS
            stack = timeline.number(*self._look(list(offsets)), held, offsets)
            if held:  # what held the GIL began before the sample was due
                timeline.add(None, (timeline.until_us + self._due) // 2)
                if at - self._due >= LONG_HOLD_US:
                    self._held_us += at - self._due
                    stack = self._holder(stack, at - timeline.until_us)
            elif late and waits:
                timeline.add(None, (timeline.until_us + at) // 2)
            elif late:  # it waited for a core, which it may have got only as the work ended
                timeline.add(None, at)
            timeline.add(stack, at)
            # Uneven, so that no periodic work can fall in with it.
            self._count += 1
            interval = max(self._interval_us, (at - timeline.began_us) // DENSE_SAMPLES)
            self._due = at + int(interval * (0.5 + self._count * _GOLDEN % 1))

    def _holder(self, seen: int, lasted_us: int) -> int:
        """If the heartbeat's thread may have let it slip, an earlier hold of that length tells."""
        if Witness.busy_until_ns + EPOCH_NS < 1000 * self._timeline.until_us:
            self._holds[seen] = lasted_us
        elif seen not in self._holds:
            alike = [stack for stack, us in self._holds.items() if 0.6 < us / lasted_us < 1.6]
            return min(alike, key=lambda stack: abs(self._holds[stack] - lasted_us), default=seen)
        return seen


def _ask_for_short_turns() -> None:
    """From Linux 6.12 on, a thread that does gets a core as soon as it wakes.

    Otherwise it may get one only when the training sleeps, and so see too much of the sleep.
    """
    number = _SCHED_SETATTR.get(os.uname().machine)
    if number and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # struct sched_attr: size, policy, flags, nice, priority, runtime, deadline and period.
        wish = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, TURN_NS, 0, 0)
        ctypes.CDLL(None).syscall(number, 0, wish, 0)


def _switches() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


@contextlib.contextmanager
def _quick_switches() -> Iterator[None]:
    _switch_s.append(sys.getswitchinterval())
    sys.setswitchinterval(SWITCH_S)
    try:
        yield
    finally:
        _restore_switches()


def _switches_are_ours() -> bool:
    """The script may have set an interval of its own."""
    now = sys.getswitchinterval()
    return bool(_switch_s) and min(abs(now - SWITCH_S), abs(now - SLOW_SWITCH_S)) < 2e-6


def _restore_switches() -> None:
    if _switches_are_ours():
        sys.setswitchinterval(_switch_s.pop() + 5e-7)  # it is cut to whole microseconds
    _switch_s.clear()


os.register_at_fork(after_in_child=_restore_switches)
