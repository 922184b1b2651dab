"""How busy an attempt's GPUs are, and how long they are unused. What was not seen is neither."""

import math
from collections.abc import Sequence

from muster_proto.hardware_pb2 import Gpu
from muster_proto.node_pb2 import AttemptStatus

# Readings come every 2 s. Anything may have happened in a longer gap than this.
LONGEST_GAP_S = 10.0
# Any training has shorter pauses, as for its start or a checkpoint. Accounts leave them out.
SHORTEST_COUNTED_S = 60.0


class Idleness:
    def __init__(self, gpu_count: int, earlier: AttemptStatus) -> None:
        """`earlier` has the totals of the worker that launched the attempt, if that was another."""
        self._count = gpu_count
        self._since: float | None = None
        self._read_at = -math.inf
        self._used_bytes: list[int] = []
        self._earlier_s = earlier.gpus_idle_total_s
        self._read_s, self._busy_s = earlier.gpus_read_s, earlier.gpus_busy_s

    def note(self, gpus: Sequence[Gpu], now: float) -> None:
        known = len(gpus) == self._count and all(
            gpu.HasField("utilisation_percent") and not gpu.lost for gpu in gpus
        )
        percent, gap_s = sum(gpu.utilisation_percent for gpu in gpus), now - self._read_at
        if known and gap_s <= LONGEST_GAP_S:
            self._read_s += gap_s
            self._busy_s += gap_s * percent / (100 * self._count)
        unused = known and not percent
        # A reading covers only part of the time since the last. Memory shows some of the rest.
        used_bytes = [gpu.used_bytes for gpu in gpus]
        if not unused or used_bytes != self._used_bytes or gap_s > LONGEST_GAP_S:
            self._earlier_s, self._since = self.total_s, None
        if unused and self._since is None:
            self._since = now
        self._read_at, self._used_bytes = now, used_bytes

    def report(self, status: AttemptStatus, now: float) -> None:
        status.gpus_idle_s, status.gpus_idle_total_s = self.idle_s(now), self.total_s
        status.gpus_read_s, status.gpus_busy_s = self._read_s, self._busy_s

    def idle_s(self, now: float) -> float:
        """Without a break, up to now."""
        return self._stretch_s if now - self._read_at <= LONGEST_GAP_S else 0

    @property
    def total_s(self) -> float:
        return self._earlier_s + (self._stretch_s if self._stretch_s >= SHORTEST_COUNTED_S else 0)

    @property
    def _stretch_s(self) -> float:
        return 0 if self._since is None else self._read_at - self._since
