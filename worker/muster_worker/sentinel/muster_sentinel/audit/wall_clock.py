"""Accounting for all of a rank's time: start-up, steps, and the pauses between them.

The hooks read the host's clock in every step. A step that is overdue holds a pause, which a hook
names if it saw one begin, and else the sentinel's thread, from the stack.
"""

from __future__ import annotations

import collections
import os
import time
from types import FrameType
from typing import Any, Tuple

from . import places, usage
from .sampling import Tally
from .stretches import Stretches

# A kind of pause, and its line.
Cause = Tuple[str, places.Place]

# A step holds a pause if it is longer than the usual one by this, and by twice the usual one.
LEAST_PAUSE_S = 0.1
MAX_CAUSES = 24
NOWHERE: places.Place = "", 0
_UNSEEN: Cause = "other", NOWHERE
_COMMUNICATING = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/")


class WallClock:
    def __init__(self, tally: Tally, since: float | None) -> None:
        """`since` is the end of an earlier training, if there was one."""
        self._tally, self.stretches = tally, Stretches()
        self._born = time.perf_counter() - _process_age_s() if since is None else since
        self._startup: dict[str, Any] | None = None
        self._began = self._seen_at = self._seen_data_s = 0.0
        self._first_step = self._seen_step = 0
        # Of recent steps: the time outside the loader, and in it.
        self._recent: collections.deque[tuple[float, float]] = collections.deque(maxlen=9)
        self._pauses: dict[Cause, tuple[float, int]] = {}
        # The latest long ones: the step, when it ended, and the seconds of the pause.
        self.latest_pauses: collections.deque[tuple[int, float, float]] = collections.deque(
            maxlen=3
        )
        # Of the step under way.
        self._saves: dict[Cause, float] = {}
        self._evaluation: Cause | None = None
        self._samples: dict[Cause, int] = {}

    def saved(self, place: places.Place, seconds: float) -> None:
        self._saves["saving", place] = self._saves.get(("saving", place), 0.0) + seconds
        self._tally.due = 0.0

    def evaluating(self) -> None:
        self._evaluation = self._evaluation or ("evaluation", places.user_place())
        self._tally.due = 0.0

    def is_overdue(self) -> bool:
        tally = self._tally
        return time.perf_counter() - tally.stepped_at > tally.patience_s / 2

    def sample(self, frame: FrameType | None) -> None:
        """From the sentinel's thread, with the training thread's innermost frame."""
        cause, samples = (_kind_of(frame), places.user_place_in(frame)), self._samples
        if cause in samples or len(samples) < 4 * MAX_CAUSES:
            samples[cause] = samples.get(cause, 0) + 1

    def step_ended(self) -> None:
        """Also for one that GradScaler skipped."""
        tally, now = self._tally, time.perf_counter()
        if self._startup is None:
            place = _mostly(self._samples.copy())
            self._startup = {"seconds": now - self._born, "at": places.describe(place)}
            self._began, self._first_step = now, tally.steps
        else:
            self._account(now)
        self._seen_step, self._seen_at, self._seen_data_s = tally.steps, now, tally.data_s
        tally.stepped_at, tally.earlier_data_s = now, tally.data_s
        tally.due = now + tally.patience_s
        self._saves, self._evaluation, self._samples = {}, None, {}

    def _account(self, now: float) -> None:
        tally, recent = self._tally, self._recent
        steps, all_data = tally.steps - self._seen_step, tally.data_s - self._seen_data_s
        data = min(tally.data_s - tally.earlier_data_s, now - tally.stepped_at)
        if steps > 1:  # the hooks only counted those before this one
            before = (all_data - data) / (steps - 1)
            mean = (tally.stepped_at - self._seen_at) / (steps - 1)
            recent.extend([(max(mean - before, 0.0), before)] * min(steps - 1, 4))
        paused = sum(self._saves.values())
        rest = now - tally.stepped_at - data - paused
        usual, usual_data = sorted(recent)[(len(recent) - 1) // 2] if recent else (rest, data)
        recent.append((rest, data))
        for cause, seconds in self._saves.items():
            self._add(cause, seconds)
        excess, least = rest - usual, max(LEAST_PAUSE_S, 2 * (usual + usual_data))
        if self._evaluation and data > usual_data:
            excess, all_data = excess + data - usual_data, all_data - data + usual_data
        if excess > (0 if self._evaluation else least):
            paused += excess
            for cause, share in self._causes().items():
                self._add(cause, excess * share)
        if paused > least:
            self.latest_pauses.append((tally.steps, now, paused))
        tally.patience_s = usual + usual_data + least
        self.stretches.add(tally.steps, steps, now - self._seen_at - paused, all_data)

    def _causes(self) -> dict[Cause, float]:
        """What the step under way paused for, with shares, and a line for each kind."""
        samples = {
            cause: count
            for cause, count in self._samples.copy().items()
            if cause not in self._saves and not (self._saves and cause[0] == "saving")
        }
        # A lone sample beside a longer stay may be of the step itself, once the pause was over.
        samples = {cause: count for cause, count in samples.items() if count > 1} or samples
        kinds: dict[str, Cause] = {}
        shares: dict[Cause, float] = {}
        for cause in sorted(samples, key=lambda cause: -samples[cause]):
            named = kinds.setdefault(cause[0], cause)
            if self._evaluation and cause[0] not in ("saving", "compiling"):
                named = self._evaluation
            shares[named] = shares.get(named, 0.0) + samples[cause] / sum(samples.values())
        return shares or {self._evaluation or _UNSEEN: 1.0}

    def _add(self, cause: Cause, seconds: float) -> None:
        if cause not in self._pauses and len(self._pauses) >= MAX_CAUSES:
            cause = cause[0], NOWHERE
        total, count = self._pauses.get(cause, (0.0, 0))
        self._pauses[cause] = total + seconds, count + 1

    def describe(self) -> dict[str, Any] | None:
        if self._startup is None:
            return None
        tally, pauses, saves = self._tally, self._pauses.copy(), self._saves.copy()
        steps, stepped_at = tally.steps, tally.stepped_at
        since = left = time.perf_counter() - stepped_at
        # A pause that came between steps belongs to the training after the last one too.
        for cause in {**saves, **self._causes()}:
            if cause in pauses and cause != _UNSEEN:
                total, count = pauses[cause]
                seconds = min(saves.get(cause, total / count), left)
                pauses[cause], left = (total + seconds, count + 1), left - seconds
        return {
            "startup": self._startup,
            "steps": steps - self._first_step,
            "training_s": stepped_at - self._began + since - left,
            "pauses": [
                {"kind": kind, "seconds": seconds, "count": count, "at": places.describe(place)}
                for (kind, place), (seconds, count) in pauses.items()
            ],
            "ending": {
                "seconds": left,
                "at": places.describe(_mostly(self._samples.copy(), but=pauses)),
            },
        }


def _mostly(samples: dict[Cause, int], but: Any = ()) -> places.Place:
    """The line that has a second's worth of the samples, and half of them."""
    counts = {cause: count for cause, count in samples.items() if cause not in but}
    least = max(4, sum(counts.values()) / 2)
    return next((place for (_, place), count in counts.items() if count >= least), NOWHERE)


def _kind_of(frame: FrameType | None) -> str:
    """By the innermost function whose name says what it is for."""
    waits = frame is not None and any(part in frame.f_code.co_filename for part in _COMMUNICATING)
    kind = "other"
    while frame:
        file, words = frame.f_code.co_filename, set(frame.f_code.co_name.lower().split("_"))
        if file.endswith("/torch/_dynamo/convert_frame.py"):
            return "compiling"
        # A name such as train_and_evaluate says nothing.
        if kind == "other" and not words & {"train", "training", "fit", "frame"}:
            if words & {"save", "saving"}:
                kind = "saving"
            elif words & {"eval", "evaluate", "evaluation", "validate", "validation"}:
                kind = "evaluation"
        frame = frame.f_back
    return "peers" if waits and kind == "other" else kind


def _process_age_s() -> float:
    ticks = usage.read("/proc/self/stat").rpartition(")")[2].split()[19:20]
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    return max(now - int(ticks[0]) / os.sysconf("SC_CLK_TCK"), 0.0) if ticks else 0.0
