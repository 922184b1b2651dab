"""The files that torch.save writes, and when."""

from __future__ import annotations

import collections
import os
import time
from typing import Any

from ..groups import c10d
from ..main_thread import clean
from . import models, places, usage

# The first so many, and as many of the latest.
KEPT = 12


class Saves:
    def __init__(self) -> None:
        self._first: list[dict[str, Any]] = []
        self._latest: collections.deque[dict[str, Any]] = collections.deque(maxlen=KEPT)

    def begins(
        self, torch: Any, target: Any, step: int
    ) -> tuple[places.Place, dict[str, Any]] | None:
        """None for a buffer in memory, as whenever a tensor is pickled."""
        path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
        if not isinstance(path, (str, os.PathLike)):
            return None
        place, joined = (
            places.user_place(),
            torch.distributed.is_available() and c10d().is_initialized(),
        )
        return place, {
            "path": os.path.realpath(path),
            "at": places.describe(place),
            "step": step,
            "sequence": models.sequence(c10d().GroupMember.WORLD) if joined else 0,
            "locked": _holds_a_lock(),
            "began_at": time.monotonic(),
        }

    def ended(self, save: dict[str, Any]) -> float:
        """Returns how long it took."""
        save["ended_at"] = time.monotonic()
        if os.path.isfile(save["path"]):
            save["path"] = clean(os.fsdecode(save["path"])[-400:])
            (self._first if len(self._first) < KEPT else self._latest).append(save)
        return float(save["ended_at"] - save["began_at"])

    def describe(self) -> list[dict[str, Any]]:
        return [*self._first[:], *list(self._latest)]


def _holds_a_lock() -> bool:
    """/proc/locks would say the same, but reading it stops every lock on the machine."""
    descriptors = os.listdir("/proc/self/fdinfo")[:256]
    return any("\nlock:" in usage.read(f"/proc/self/fdinfo/{fd}") for fd in descriptors)
