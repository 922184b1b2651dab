"""A rank's use of the host's cores and memory."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import Any, Callable

MAX_POINTS = 64


class Curve:
    """A bounded series. When it is full, neighbouring points are merged."""

    def __init__(self, merge: Callable[[float, float, int], float]) -> None:
        self._merge = merge
        self._points: list[tuple[float, float]] = []
        self._width, self._filled = 1, 1

    def add(self, at_s: float, value: float) -> None:
        points = self._points
        if self._filled < self._width:
            points[-1] = at_s, self._merge(points[-1][1], value, self._filled)
            self._filled += 1
            return
        if len(points) == MAX_POINTS:
            pairs = zip(points[::2], points[1::2])
            points[:] = [(b[0], self._merge(a[1], b[1], 1)) for a, b in pairs]
            self._width *= 2
        points.append((at_s, value))
        self._filled = 1

    def describe(self) -> list[dict[str, float]]:
        return [{"at_s": round(at_s, 2), "value": value} for at_s, value in self._points]


def highest(old: float, new: float, weight: int) -> float:
    return max(old, new)


def mean(old: float, new: float, weight: int) -> float:
    return (old * weight + new) / (weight + 1)


class Usage:
    def __init__(self) -> None:
        self._born = time.monotonic()
        self._memory = Curve(highest)
        self._began: tuple[float, float] | None = None
        self._latest: tuple[float, float] | None = None

    def age_s(self) -> float:
        return time.monotonic() - self._born

    def training_began(self, workers: list[int]) -> None:
        self._began = self.age_s(), _cpu_s(workers)

    def sample(self, workers: list[int], training: bool) -> None:
        resident = _read("/proc/self/statm").split()[1:2]
        if resident:
            self._memory.add(self.age_s(), int(resident[0]) * os.sysconf("SC_PAGE_SIZE"))
        if training and self._began:
            self._latest = self.age_s(), _cpu_s(workers)

    def describe(self) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "host_memory": self._memory.describe(),
            "cores": sorted(os.sched_getaffinity(0)),
            "core_quota": _core_quota(),
        }
        peak = _read("/proc/self/status").partition("VmHWM:")[2].split()[:1]
        if peak:
            fields["host_memory_bytes"] = int(peak[0]) << 10
        if self._began and self._latest and self._latest[0] > self._began[0]:
            (began, before), (ended, after) = self._began, self._latest
            fields.update(began_s=began, ended_s=ended)
            if ended - began >= 0.2:  # the kernel counts in hundredths of a second
                fields["cpu_cores"] = max(after - before, 0) / (ended - began)
        return fields


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return file.read()
    return ""


def _cpu_s(workers: list[int]) -> float:
    """Of this process, its finished children, and those loader workers that are still there."""
    ticks, own = 0, str(os.getpid())
    for pid in set(workers):
        fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if fields[1:2] == [own]:
            ticks += int(fields[11]) + int(fields[12])
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


def _core_quota() -> int:
    """The cores that a container's or a service's cgroup allows, or zero for no limit."""
    path = _read("/proc/self/cgroup").rpartition("0::")[2].strip()
    limits = []
    while True:
        words = _read(f"/sys/fs/cgroup{path}/cpu.max").split()
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
        if "/" not in path:
            return min(limits, default=0)
        path = path.rpartition("/")[0]
