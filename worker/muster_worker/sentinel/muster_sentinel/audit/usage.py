"""A rank's use of the host's cores and memory."""

from __future__ import annotations

import ctypes
import math
import os
import time
from typing import Any, Callable

MAX_POINTS = 64
FIRST_GAP_STEPS = 8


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


class _Heap(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = (
        ("others", ctypes.c_size_t * 8),
        ("free", ctypes.c_size_t),
        ("top", ctypes.c_size_t),
    )


# From glibc 2.33 on.
_mallinfo: Any = getattr(ctypes.PyDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _Heap


def _free_in_heap() -> int:
    """Freed tensors leave holes, so that a full queue of them seems to grow on for a while."""
    return int(_mallinfo().free) if _mallinfo else 0


class Growth:
    """Memory at the ends of steps, which is the same from step to step unless something is kept."""

    def __init__(self) -> None:
        self._points: list[dict[str, float]] = []
        self._gap = self.next_step = FIRST_GAP_STEPS
        self._born = time.monotonic()

    def add(self, step: int, gpu_bytes: int) -> None:
        # Without mapped files, which the kernel takes back when it needs to.
        pages = read("/proc/self/statm").split()
        counts = (int(pages[1]) - int(pages[2]), int(pages[5])) if pages else (0, 0)
        page, free = os.sysconf("SC_PAGE_SIZE"), _free_in_heap()
        host, allocated = (max(count * page - free, 0) for count in counts)
        at_s = round(time.monotonic() - self._born, 3)
        point = {"step": step, "at_s": at_s, "host_bytes": host, "gpu_bytes": gpu_bytes}
        points = [*self._points, dict(point, host_allocated_bytes=allocated)]
        if len(points) > MAX_POINTS:
            points, self._gap = points[::2], (step - int(points[0]["step"])) * 2 // MAX_POINTS
        self._points, self.next_step = points, step + self._gap

    def describe(self) -> dict[str, Any]:
        return {"growth": self._points, "host_room_bytes": _room_bytes()}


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
        resident = read("/proc/self/statm").split()[1:2]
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
        peak = read("/proc/self/status").partition("VmHWM:")[2].split()[:1]
        if peak:
            fields["host_memory_bytes"] = int(peak[0]) << 10
        if self._began and self._latest and self._latest[0] > self._began[0]:
            (began, before), (ended, after) = self._began, self._latest
            fields.update(began_s=began, ended_s=ended)
            if ended - began >= 0.2:  # the kernel counts in hundredths of a second
                fields["cpu_cores"] = max(after - before, 0) / (ended - began)
        return fields


def read(path: str) -> str:
    """A small file of the kernel's. `open` would cost the training thread several times as much."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 1 << 14).decode(errors="replace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def _cpu_s(workers: list[int]) -> float:
    """Of this process, its finished children, and those loader workers that are still there."""
    ticks, own = 0, str(os.getpid())
    for pid in set(workers):
        fields = read(f"/proc/{pid}/stat").rpartition(")")[2].split()
        if fields[1:2] == [own]:
            ticks += int(fields[11]) + int(fields[12])
    return sum(os.times()[:4]) + ticks / os.sysconf("SC_CLK_TCK")


def _cgroups() -> list[str]:
    """The folders of this process's cgroup and of those above it."""
    parts = read("/proc/self/cgroup").rpartition("0::")[2].strip().split("/")
    return ["/sys/fs/cgroup" + "/".join(parts[: end + 1]) for end in range(len(parts))]


def _core_quota() -> int:
    """The cores that a container's or a service's cgroup allows, or zero for no limit."""
    limits = [read(f"{folder}/cpu.max").split() for folder in _cgroups()]
    quotas = [int(w[0]) / int(w[1]) for w in limits if len(w) == 2 and w[0].isdigit()]
    return math.ceil(min(quotas, default=0))


def _room_bytes() -> int | None:
    """How much more memory the machine and the cgroups allow."""
    available = read("/proc/meminfo").partition("MemAvailable:")[2].split()[:1]
    rooms = [int(kilobytes) << 10 for kilobytes in available]
    for folder in _cgroups():
        if (limit := read(f"{folder}/memory.max").strip()).isdigit():
            used = read(f"{folder}/memory.stat").partition("anon ")[2].split()[:1]
            rooms.append(max(int(limit) - sum(map(int, used)), 0))
    return min(rooms, default=None)
