"""The kernel's count of processes that it killed for memory."""

import collections
import re

from muster_worker.shim.processes import read_proc

# An older kill did not end this job. The count covers the whole node, cgroup limits included.
RECENT_S = 5.0


class OomCounter:
    def __init__(self, path: str = "/proc/vmstat") -> None:
        self._path = path
        self._readings: collections.deque[tuple[float, int]] = collections.deque()

    def recent_kills(self, now: float) -> int:
        match = re.search(rb"(?m)^oom_kill (\d+)", read_proc(self._path))
        self._readings.append((now, int(match[1]) if match else 0))
        while len(self._readings) > 2 and self._readings[1][0] < now - RECENT_S:
            self._readings.popleft()
        return self._readings[-1][1] - self._readings[0][1]
