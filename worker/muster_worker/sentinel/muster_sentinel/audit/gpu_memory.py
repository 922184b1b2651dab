"""The GPUs that a rank trains on, and what it holds on each."""

from __future__ import annotations

import time
from typing import Any

from . import devices

EVERY_S = 2.0


class GpuMemory:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # CUDA's number of the first that holds parameters.
        self.first: int | None = None
        self.facts: dict[str, Any] = {}
        self._due = 0.0

    def look_before_training(self, model: Any) -> bool:
        """A stray context may be why the first step never ends, and its rank is then killed."""
        cuda = self._torch.cuda
        gpus = devices.holding(model.parameters(), cuda)
        if not gpus or cuda.is_current_stream_capturing():
            return False
        own = sorted({*self.facts.get("gpus", ()), *devices.gpu_numbers(gpus)})
        self.facts.update(gpus=own, contexts=devices.contexts(self._torch))
        return True

    def trains(self, parameters: list[Any]) -> None:
        gpus = devices.holding(parameters, self._torch.cuda)
        self.first, self._due = gpus[0] if gpus else None, 0.0
        self.facts.update(on_gpu=bool(gpus), gpus=devices.gpu_numbers(gpus))

    def is_due(self) -> bool:
        return self.first is not None and time.monotonic() >= self._due

    def read(self) -> None:
        if self.first is not None and not self._torch.cuda.is_current_stream_capturing():
            self._due = time.monotonic() + EVERY_S
            self.facts["contexts"] = devices.contexts(self._torch)

    def allocated_bytes(self) -> int:
        return 0 if self.first is None else int(self._torch.cuda.memory_allocated(self.first))
