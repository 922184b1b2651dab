"""Counting collectives by the place that calls them."""

from __future__ import annotations

import collections
import functools
from typing import Any

from . import places

OPERATIONS = (
    "all_reduce", "all_reduce_coalesced", "all_gather", "all_gather_single", "all_gather_object",
    "all_gather_into_tensor", "all_to_all", "all_to_all_single", "barrier", "monitored_barrier",
    "broadcast", "broadcast_object_list", "gather", "gather_object", "reduce", "reduce_scatter",
    "reduce_scatter_single", "reduce_scatter_tensor", "scatter", "scatter_object_list",
    "send", "recv",
)  # fmt: skip
MAX_SOURCES = 32
RECENT_STEPS = 32

# By the file that makes the call: a name, and whether the model's parallelism needs the calls.
_LIBRARIES = (
    ("/torch/nn/modules/_functions.py", "SyncBatchNorm", False),
    ("/torch/nn/parallel/", "DDP", True),
    ("/torch/distributed/algorithms/", "DDP", True),
    ("/torch/distributed/fsdp/", "FSDP", True),
    ("/torch/distributed/_composable/fsdp/", "FSDP", True),
    ("/torch/distributed/optim/", "sharded optimizer", True),
    ("/torch/distributed/pipelining/", "pipeline", True),
    ("/torch/distributed/tensor/", "DTensor", True),
    ("/deepspeed/", "DeepSpeed", True),
    ("/megatron/", "Megatron", True),
)
# These broadcast in every step, to deal out batches or to agree on stopping.
_FRAMEWORKS = (("lightning", "Lightning"), ("/accelerate/", "Accelerate"))


@functools.lru_cache(maxsize=256)
def _library(file: str, operation: str) -> tuple[str, bool] | None:
    for part, name in _FRAMEWORKS if operation.startswith("broadcast") else ():
        if part in file and not places.is_users(file):
            return name, True
    return next(((name, inherent) for part, name, inherent in _LIBRARIES if part in file), None)


class Source:
    def __init__(self, name: str, place: places.Place, inherent: bool) -> None:
        self.name, self.place, self.inherent = name, place, inherent
        self.calls = self.steps = 0
        self.recent_s: collections.deque[float] = collections.deque(maxlen=RECENT_STEPS)


class Sources:
    def __init__(self) -> None:
        self.ddp = Source("DDP", ("", 0), True)
        self._sources: dict[object, Source] = {"DDP": self.ddp}
        self._others = Source("others", ("", 0), False)
        self._steps = 0

    def of_caller(self, operation: str, inherent: bool) -> Source:
        library = _library(places.calling_file(), operation)
        key: Any = library[0] if library else (operation, places.user_place())
        source = self._sources.get(key)
        if source is None and len(self._sources) >= MAX_SOURCES:
            return self._sources.setdefault("others", self._others)
        if source is None:
            name, inherent = library or (operation, inherent or operation in ("send", "recv"))
            source = self._sources[key] = Source(name, places.user_place(), inherent)
        return source

    def add_step(self, spent: dict[Source, float]) -> None:
        self._steps += 1
        for source, seconds in spent.items():
            source.steps += 1
            source.recent_s.append(seconds)

    def describe(self) -> list[dict[str, Any]]:
        described = []
        for source in list(self._sources.values()):
            if source.calls and (recent := sorted(source.recent_s)):
                fields = {
                    "name": source.name,
                    "inherent": source.inherent,
                    "calls_per_step": source.calls / self._steps,
                    **places.describe(source.place),
                }
                if len(recent) >= 3:
                    # The lower quartile, since the slow calls are those that waited for a peer.
                    fields["time_s"] = recent[len(recent) // 4] * source.steps / self._steps
                described.append(fields)
        return described
