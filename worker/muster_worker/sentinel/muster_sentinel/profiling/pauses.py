"""Collections of garbage and compilations, while a rank is sampled."""

from __future__ import annotations

import gc
import sys
import time
from typing import Any

from ..audit import hooks
from ..main_thread import clean
from . import sampler

SHORTEST_NS = 100_000
MAX_COLLECTIONS = 5000


class Pauses:
    def __init__(self) -> None:
        self._collections: list[tuple[int, int]] = []
        self._began = 0
        self._compilations = compilations()
        hooks.skip_frame(Pauses._collecting.__code__)
        gc.callbacks.append(self._collecting)

    def _collecting(self, phase: str, _: object) -> None:
        """It may run within compiled code, so it calls no Python function."""
        now = time.monotonic_ns()
        if phase == "start":
            self._began = now
        elif self._began and now - self._began >= SHORTEST_NS:
            self._collections.append((self._began, now - self._began))

    def close(self) -> None:
        if self._collecting in gc.callbacks:
            gc.callbacks.remove(self._collecting)

    def describe(self) -> dict[str, Any]:
        """Fields of RankRecording in profile.proto."""
        collections, counts = self._collections[:MAX_COLLECTIONS], compilations()
        again = (count - max(self._compilations.get(key, 0), 1) for key, count in counts.items())
        failures = vars(sys.modules.get("torch._dynamo.utils", sys)).get("guard_failures", {})
        most: list[Any] = max(list(failures.values()), key=len, default=[])
        return {
            "collections_us": [(sampler.EPOCH_NS + began) // 1000 for began, _ in collections],
            "collection_lasted_us": [lasted // 1000 for _, lasted in collections],
            "recompilations": sum(max(count, 0) for count in again),
            "most_compilations": max(counts.values(), default=0),
            "failed_guard": clean(str(getattr(most[-1], "reason", most[-1]))[:300]) if most else "",
        }


def compilations() -> dict[object, int]:
    """How often each function has been compiled."""
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return dict(getattr(frames, "FRAME_COMPILE_COUNTER", {}))
