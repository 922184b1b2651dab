"""Timing a sample of the steps, and splitting each into data, peers and the rest."""

from __future__ import annotations

import collections
import contextlib
import os
from typing import Any

from . import sampling
from .collectives import Source, Sources
from .devices import HostClock

WARM_UP_STEPS = 5
BLOCK_STEPS = 5
MAX_BLOCKS = 24
MAX_SPANS = 8192
MAX_UNREAD = 64
# A step this many times the usual, and this long, held an evaluation, a checkpoint or a compiler.
PAUSE_FACTOR, PAUSE_S = 10, 0.25


class TimedStep:
    def __init__(self, number: int, clock: HostClock, starved_s: float) -> None:
        self.number, self.clock, self.starved_s = number, clock, starved_s
        self.began, self.ended = clock.start(), None
        # Each with its two marks. The flag says that the loader was starting or stopping.
        self.fetches: list[tuple[bool, Any, Any]] = []
        self.collectives: list[tuple[Source, int, Any, Any]] = []
        self.spoiled = self.began is None

    def mark(self) -> Any:
        mark = None if self.spoiled else self.clock.mark()
        if mark is None or len(self.fetches) + len(self.collectives) > MAX_SPANS:
            self.spoiled = True
            self.fetches.clear()
            self.collectives.clear()
        return mark


class Timing:
    def __init__(self, clock: HostClock, sources: Sources, read: list[tuple[float, ...]]) -> None:
        """Each step is also added to `read`, as Stretches wants it."""
        self.clock, self._sources, self._read_steps = clock, sources, read
        self._unread: collections.deque[TimedStep] = collections.deque(maxlen=MAX_UNREAD)
        self._rests: collections.deque[float] = collections.deque(maxlen=9)
        self._blocks: collections.deque[dict[str, Any]] = collections.deque(maxlen=MAX_BLOCKS)
        self._block: list[tuple[float, ...]] = []
        self._block_began, self._timed = 0, 0
        # Steps that the sample stands for, and their total, data and peers' seconds.
        self._sums = 0.0, 0.0, 0.0, 0.0
        self._scheduler = -1
        if not clock.on_gpu:
            with contextlib.suppress(OSError):
                self._scheduler = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def close(self) -> None:
        if self._scheduler >= 0:
            os.close(self._scheduler)
        self._scheduler = -1

    def advance(self, ended: TimedStep | None, following: int | None) -> TimedStep | None:
        """End one step, and begin the next if its number is given."""
        starved_s = self._starved_s() if ended or following else 0.0
        if ended:
            ended.ended, ended.starved_s = ended.mark(), starved_s - ended.starved_s
            self._unread.append(ended)
        if self._unread:
            self.collect()
        return TimedStep(following, self.clock, starved_s) if following else None

    def collect(self) -> None:
        unread = self._unread
        while unread and (unread[0].spoiled or self.clock.has_reached(unread[0].ended)):
            step = unread.popleft()
            self._block_began = self._block_began or step.number
            if not step.spoiled:
                self._read(step)
            self._timed += 1
            if self._timed % BLOCK_STEPS == 0:
                self._close_block()

    def _starved_s(self) -> float:
        """How long this thread has been ready to run with no core to run on."""
        try:
            return int(os.pread(self._scheduler, 128, 0).split()[1]) / 1e9
        except (OSError, ValueError, IndexError):
            return 0.0

    def _read(self, step: TimedStep) -> None:
        between = self.clock.between
        total, data, restart, peers = between(step.began, step.ended), 0.0, 0.0, 0.0
        for restarting, first, second in step.fetches:
            span = between(first, second)
            data, restart = data + span, restart + span * restarting
        usual = sorted(self._rests)[len(self._rests) // 2] if self._rests else total
        self._rests.append(total - data)
        if total - data > max(PAUSE_FACTOR * usual, PAUSE_S):
            return
        spent: dict[Source, float] = {}
        for source, calls, first, second in step.collectives:
            span = between(first, second)
            peers, spent[source] = peers + span, spent.get(source, 0.0) + span
            source.calls += calls
        self._sources.add_step(spent)

        own = max(total - peers, data, 1e-9)
        fed = min(max(1 - step.starved_s / own, 0.0), 1.0)
        spans = total, data, restart, peers, step.starved_s
        self._block.append((*spans, data * fed, (own - data) * fed))
        self._read_steps.append((total, data, restart, data * fed))
        weight = 1 / sampling.chance(step.number)
        steps, totals, datas, waits = self._sums
        self._sums = (
            steps + weight,
            totals + weight * total,
            datas + weight * data,
            waits + weight * peers,
        )

    def _close_block(self) -> None:
        if steps := len(self._block):
            *columns, computes = zip(*self._block)
            names = "total_s", "data_s", "restart_s", "peers_s", "starved_s", "own_data_s"
            block = {name: sum(column) / steps for name, column in zip(names, columns)}
            block.update(first_step=self._block_began, own_compute_s=sorted(computes)[steps // 2])
            self._blocks.append(block)
        self._block, self._block_began = [], 0

    def describe(self) -> dict[str, Any]:
        steps, total, data, peers = self._sums
        if not steps:
            return {}
        mean = {"total_s": total / steps, "data_s": data / steps, "peers_s": peers / steps}
        return {"mean": mean, "blocks": list(self._blocks)}
