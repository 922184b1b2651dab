"""CUDA graphs. The recorder misses their replays, and must not be read during their capture."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import time
import weakref
from typing import Any, Callable, Iterator

from . import groups

# A read of the recorder takes milliseconds, unless the GPU is stuck.
READ_S = 2.0


class Graphs:
    def __init__(self) -> None:
        self.replays = 0
        # Of graphs that hold a collective, by the name of its group.
        self.replays_in: collections.Counter[str] = collections.Counter()
        # Unix nanoseconds between which operations were captured, and did not run.
        self.captures: collections.deque[tuple[int, int]] = collections.deque(maxlen=1024)
        # Set while a profile is taken.
        self.before_capture: Callable[[], None] | None = None
        self._open: dict[int, tuple[int, dict[str, int]]] = {}
        self._groups: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
        self._reading = threading.Lock()

    @property
    def capturing(self) -> bool:
        return bool(self._open)

    @contextlib.contextmanager
    def held_off(self) -> Iterator[bool]:
        """Whether CUDA events may be queried, which would invalidate a capture."""
        with self._reading:
            yield not self._open

    def hook(self, graph_class: Any) -> None:
        begin, end, replay = graph_class.capture_begin, graph_class.capture_end, graph_class.replay

        @functools.wraps(begin)
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
            if before := self.before_capture:
                before()
            self._open[id(graph)] = time.time_ns(), _counts()
            if self._reading.acquire(timeout=READ_S):
                self._reading.release()
            try:
                return begin(graph, *args, **kwargs)
            except BaseException:
                self._close(graph)
                raise

        @functools.wraps(end)
        def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return end(graph, *args, **kwargs)
            finally:
                self._close(graph)

        @functools.wraps(replay)
        def counted(graph: Any, *args: Any, **kwargs: Any) -> Any:
            self.replays += 1
            if self._groups:
                self.replays_in.update(self._groups.get(graph, ()))
            return replay(graph, *args, **kwargs)

        graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end
        graph_class.replay = counted

    def _close(self, graph: Any) -> None:
        with contextlib.suppress(Exception):
            began_ns, before = self._open[id(graph)]
            self.captures.append((began_ns, time.time_ns()))
            if used := [name for name, count in _counts().items() if count > before.get(name, 0)]:
                self._groups[graph] = used
                self.replays_in.update(dict.fromkeys(used, 0))
        self._open.pop(id(graph), None)


def _counts() -> dict[str, int]:
    try:
        return groups.counts(set())
    except Exception:  # the recorder meets the same error, and reports it
        return {}


# Hooked when torch is imported, which can be before the process turns out to be a rank.
GRAPHS = Graphs()
