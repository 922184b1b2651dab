"""When a rank's measures are written to their file."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from .. import record
from . import hooks

# Often while a job is young and its user is looking, and then seldom.
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 1.0, 15.0
# For the live views, between the steps that the audit samples. Each costs a whole look.
LOSS_PERIOD_S = 1.9


class Writer:
    def __init__(self, path: str, rank: dict[str, Any]) -> None:
        """`rank` holds the heartbeat's lasting fields."""
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._rank, self._audit = rank, hooks.audit or hooks.begin()
        self._audit.on_training = None
        self._number = 0
        self._writing = threading.Lock()
        self._born = self._due = self._loss_due = time.monotonic()

    @property
    def steps(self) -> int:
        return hooks.steps()

    def pace(self) -> dict[str, Any] | None:
        """One rank's loss will do, so the others are spared it. A pipeline's is on its last."""
        rank, now = self._rank["rank"], time.monotonic()
        if now >= self._loss_due and rank in (-1, 0, self._rank.get("world_size", 1) - 1):
            self._loss_due = now + LOSS_PERIOD_S
            self._audit.want_loss()
        return self._audit.pace()

    def joining(self) -> None:
        """At once, since ranks with the wrong numbers may not live long."""
        self._audit.joining(self._rank["rank"], self._rank["world_size"])
        self._write()

    def tick(self) -> None:
        now = time.monotonic()
        self._audit.look_at_pause()
        if now >= self._due or self._audit.is_urgent:
            self._audit.is_urgent = False
            self._due = now + min(max((now - self._born) / 4, SHORTEST_PERIOD_S), LONGEST_PERIOD_S)
            self._write()

    def flush(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            hooks.catch_up()
        self._audit.flush()
        self._write()

    def _write(self) -> None:
        # A signal handler may come here while its own thread is writing.
        if not self._writing.acquire(timeout=1):
            return
        try:
            self._number += 1
            fields = dict(self._audit.describe(), rank=self._rank["rank"])
            record.write(self._fd, self._number, fields)
        except Exception as error:
            self._audit.fail("description", error)
        finally:
            self._writing.release()
