"""Gathering what the ranks measure of their training, and what NVML shows of their GPUs."""

import json
from collections.abc import Iterable
from pathlib import Path

from google.protobuf import json_format

from muster_proto.audit_pb2 import CurvePoint, GpuUse
from muster_proto.hardware_pb2 import Gpu
from muster_proto.measures_pb2 import NodeMeasures, RankMeasures
from muster_worker.observe.heartbeats import Reporter
from muster_worker.sentinel.muster_sentinel import record
from muster_worker.sentinel.muster_sentinel.audit.usage import Curve, highest, mean

# A job must not make its node's report too large to be heard.
MAX_BYTES = 1 << 20
MAX_PROCESSES = 256


class MeasuresReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ranks: dict[int, tuple[int, RankMeasures]] = {}
        self._gpus: dict[int, tuple[Gpu, Curve, Curve]] = {}
        self._throttled: dict[int, list[str]] = {}

    def note_gpus(self, gpus: Iterable[Gpu], at_s: float) -> None:
        for gpu in gpus:
            _, memory, use = self._gpus.get(gpu.index) or (gpu, Curve(highest), Curve(mean))
            self._gpus[gpu.index] = gpu, memory, use
            if gpu.HasField("used_bytes"):
                memory.add(at_s, gpu.used_bytes)
            if gpu.HasField("utilisation_percent"):
                use.add(at_s, gpu.utilisation_percent)
            if gpu.throttling or gpu.utilisation_percent:  # an idle GPU cools down
                self._throttled[gpu.index] = list(gpu.throttling)

    def refresh(self, reporters: Iterable[Reporter]) -> bool:
        """Returns whether any rank has written something new."""
        old, self._ranks = self._ranks, {}
        for reporter in list(reporters)[-MAX_PROCESSES:]:
            if found := self._read(reporter, old.get(reporter.pid)):
                self._ranks[reporter.pid] = found
        return any(old.get(pid) is not found for pid, found in self._ranks.items())

    def _read(
        self, reporter: Reporter, known: tuple[int, RankMeasures] | None
    ) -> tuple[int, RankMeasures] | None:
        path = f"{self._folder}/{reporter.pid}{record.MEASURES_SUFFIX}"
        number, payload = record.read(path) or (0, b"")
        if not payload or (known and known[0] == number):
            return known
        try:
            fields = json.loads(payload)
            return number, json_format.ParseDict(fields, RankMeasures(), ignore_unknown_fields=True)
        except (ValueError, TypeError, OverflowError, RecursionError, json_format.ParseError):
            return known

    def measures(self) -> NodeMeasures:
        node, room = NodeMeasures(), MAX_BYTES
        for _, rank in sorted(self._ranks.values(), key=lambda item: -item[1].steps):
            room -= rank.ByteSize()
            if room > 0:
                node.ranks.append(rank)
        for index, (gpu, memory, use) in sorted(self._gpus.items()):
            curves = [[CurvePoint(**point) for point in c.describe()] for c in (memory, use)]
            node.gpus.append(
                GpuUse(
                    index=index,
                    total_bytes=gpu.memory_bytes or None,
                    peak_bytes=max((int(point.value) for point in curves[0]), default=None),
                    memory=curves[0],
                    utilisation=curves[1],
                )
            )
            if reasons := self._throttled.get(index):
                node.throttled.add(gpu=index, reasons=reasons)
        return node
