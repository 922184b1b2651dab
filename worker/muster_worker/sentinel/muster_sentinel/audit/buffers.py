"""Checksums of the buffers that a DDP model changes and DDP does not broadcast."""

from __future__ import annotations

import functools
import re
from typing import Any

from ..main_thread import clean
from .devices import Values, checksum, some_of

MAX_WATCHED, MAX_DESCRIBED = 16, 3
VALUES_OF_EACH = 256
# While none has changed, they are looked at in one step of so many.
IDLE_GAP = 16

# Each rank's own by design: statistics of its batches, tallies, and what it remembers of them.
_OWN = re.compile(
    r"running_(mean|var|std)|(^|_)(queue|bank|memory|mem|cache|cached|state|hidden|history|local"
    r"|rank|seen|steps?|count|counter|total|loss|metric|stats|last|prev)(_|\d|$)"
    r"|^(w_avg|magnitude_ema)$"  # StyleGAN's
)
_OWN_MODULES = ("torch.ao.", "torch.quantization.", "torchmetrics.")


class Buffers:
    def __init__(self) -> None:
        self._checks: dict[str, list[dict[str, Any]]] = {}
        self._changing: list[str] = []
        self._step = -IDLE_GAP
        self._names: list[str] | None = None

    def are_due(self, step: int) -> bool:
        return step >= self._step + (1 if self._changing else IDLE_GAP)

    def check(self, ddp: Any, moment: dict[str, int], values: Values) -> None:
        """Before a step's first forward pass, by when the script has had its chance to share."""
        self._step = moment["step"]
        if self._names is None:
            self._names = [] if ddp.broadcast_buffers else _shared(ddp)
        for name in self._changing[:MAX_DESCRIBED] or self._names:
            buffer = ddp.module
            for part in name.split("."):
                buffer = getattr(buffer, part, None)
            if values.can_read(buffer) and buffer.numel() and buffer.is_contiguous():
                deliver = functools.partial(self._add, name, moment)
                values.read(some_of(buffer, VALUES_OF_EACH), deliver)

    def _add(self, name: str, moment: dict[str, int], samples: list[float]) -> None:
        if sums := checksum(samples):
            checks = self._checks.setdefault(name, [])
            checks.append({**moment, **sums})
            if sums["sum"] != checks[0]["sum"] and name not in self._changing:
                self._changing.append(name)

    def describe(self) -> list[dict[str, Any]]:
        names = self._changing[:MAX_DESCRIBED]
        return [{"name": clean(name[-200:]), "checks": self._checks[name][:]} for name in names]


def _shared(ddp: Any) -> list[str]:
    """Those that a checkpoint holds as part of the model."""
    names = []
    for path, module in ddp.module.named_modules():
        kinds = type(module).__mro__
        if any(k.__module__.startswith(_OWN_MODULES) or "BatchNorm" in k.__name__ for k in kinds):
            continue
        for name, buffer in module._buffers.items():
            passing = name in module._non_persistent_buffers_set or _OWN.search(name.lower())
            if buffer is not None and buffer.is_floating_point() and not passing:
                names.append(f"{path}.{name}".lstrip("."))
    names = [name for name in names if name not in getattr(ddp, "parameters_to_ignore", ())]
    return names[:: len(names) // MAX_WATCHED + 1]
