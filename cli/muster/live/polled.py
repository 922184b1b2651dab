"""Asking one source again and again, so that one that does not answer holds up no other."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from muster.errors import MusterError

T = TypeVar("T")

# Whoever asks within this time of another gets the same answer.
SHARED_S = 0.2


class Answer(NamedTuple):
    age_s: float
    # Why the value is an old one, or missing.
    error: MusterError | None


class Polled(Generic[T]):
    def __init__(self, fetch: Callable[[], T]) -> None:
        """`fetch` has a deadline of its own."""
        self.value: T | None = None
        self._fetch = fetch
        self._error: MusterError | None = None
        self._asked_at = self._answered_at = -math.inf
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def ask(self) -> "Polled[T]":
        with self._starting:
            busy = self._thread and self._thread.is_alive()
            if not busy and time.monotonic() - self._asked_at >= SHARED_S:
                self._asked_at = time.monotonic()
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()
        return self

    def answer(self) -> Answer:
        """A source that failed the last time is not waited for."""
        if self._thread and not self._error:
            self._thread.join()
        return Answer(time.monotonic() - self._answered_at, self._error)

    def _run(self) -> None:
        try:
            self.value = self._fetch()
            self._answered_at, self._error = time.monotonic(), None
        except MusterError as error:
            self._error = error
