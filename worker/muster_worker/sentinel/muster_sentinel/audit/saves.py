"""The files that a rank saves tensors to, and when."""

from __future__ import annotations

import collections
import os
import time
from typing import Any, NamedTuple

from ..groups import c10d
from ..main_thread import clean
from . import models, places, usage

# The first so many, and as many of the latest.
KEPT = 12
MAX_PLACES = 64


class Saver(NamedTuple):
    """A function that writes a file, with the position and the name of that argument."""

    name: str
    position: int
    keyword: str
    suffix: str = ""

    def path(self, args: Any, kwargs: Any) -> str | None:
        """None for a buffer in memory, as whenever a tensor is pickled, and for appending."""
        target = args[self.position] if len(args) > self.position else kwargs.get(self.keyword)
        if isinstance(target, (str, os.PathLike)):
            path = os.fsdecode(target)
            return path if path.endswith(self.suffix) else path + self.suffix
        name = getattr(target, "name", None)
        replaced = isinstance(name, (str, os.PathLike)) and "w" in str(getattr(target, "mode", ""))
        return os.fsdecode(name) if name and replaced else None


class Saves:
    def __init__(self) -> None:
        self._first: list[dict[str, Any]] = []
        self._latest: collections.deque[dict[str, Any]] = collections.deque(maxlen=KEPT)
        # Asked once for each line, since a script may save in every step.
        self._locked: dict[places.Place, bool] = {}

    def begins(
        self, torch: Any, saver: Saver, path: str | None, step: int
    ) -> tuple[places.Place, dict[str, Any]] | None:
        if path is None:
            return None
        place = places.user_place()
        if place not in self._locked and len(self._locked) < MAX_PLACES:
            self._locked[place] = _holds_a_lock()
        joined = torch.distributed.is_available() and c10d().is_initialized()
        return place, {
            "function": saver.name,
            "path": os.path.realpath(path),
            "at": places.describe(place),
            "step": step,
            "sequence": models.sequence(c10d().GroupMember.WORLD) if joined else 0,
            "locked": self._locked.get(place, True),
            "began_at": time.monotonic(),
        }

    def ended(self, save: dict[str, Any]) -> float:
        """Returns how long it took."""
        save["ended_at"] = time.monotonic()
        if os.path.isfile(save["path"]):
            save["path"] = clean(save["path"][-400:])
            (self._first if len(self._first) < KEPT else self._latest).append(save)
        return float(save["ended_at"] - save["began_at"])

    def describe(self) -> list[dict[str, Any]]:
        return [*self._first[:], *list(self._latest)]


def _holds_a_lock() -> bool:
    """/proc/locks would say the same, but reading it stops every lock on the machine."""
    descriptors = os.listdir("/proc/self/fdinfo")[:256]
    return any("\nlock:" in usage.read(f"/proc/self/fdinfo/{fd}") for fd in descriptors)
