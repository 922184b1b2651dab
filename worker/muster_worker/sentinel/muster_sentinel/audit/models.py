"""The wrapped models, and checksums of DDP's parameters."""

from __future__ import annotations

import collections
import functools
import math
import weakref
from typing import Any

from ..groups import members
from . import places, sampling
from .devices import Values

MAX_MODELS = 4
MAX_TENSORS = 256
VALUES_OF_EACH = 16
EARLY_CHECKS, LATE_CHECKS = 64, 40


def is_checked(step: int) -> bool:
    """Often at first, where most faults begin. The check is made in the following step."""
    if step < sampling.DENSE_STEPS:
        return 0 < step <= 16 or (step > 16 and step % 4 == 0)
    return sampling.is_sampled(step + 1, share=1 / 4)


def sequence(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0  # a backend that does not count


class Replica:
    def __init__(self, ddp: Any, number: int) -> None:
        self.model, self._module = weakref.ref(ddp), weakref.ref(ddp.module)
        self.ranks = members(ddp.process_group)
        self.trained_through = False
        self._number, self._place = number, places.user_place()
        self._early: list[dict[str, Any]] = []
        self._late: collections.deque[dict[str, Any]] = collections.deque(maxlen=LATE_CHECKS)

    def check(self, step: int, torch: Any, values: Values) -> None:
        ddp, module = self.model(), self._module()
        # A wrapper that was dropped before it ever trained still shows what the script meant.
        if module is None or (ddp is None and self.trained_through):
            return
        # Local SGD lets the replicas drift on purpose.
        if "localsgd" in repr(getattr(ddp, "_comm_hooks", "")).lower():
            return
        ignored = getattr(ddp, "parameters_to_ignore", ())
        shared = [
            parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and name not in ignored
        ]
        shared = [p for p in shared[:: len(shared) // MAX_TENSORS + 1] if values.can_read(p)]
        samples = [_some_of(p) for p in shared if p.device == shared[0].device and p.numel()]
        if samples:
            # Under join(), ranks reach the same step at different times. This tells them apart.
            check = {"step": step, "sequence": sequence(getattr(ddp, "process_group", None))}
            values.read(torch.cat(samples), functools.partial(self._add, check))

    def _add(self, check: dict[str, Any], samples: list[float]) -> None:
        # Weights that differ, so that changes which cancel out, as a softmax's do, still show.
        total = sum(sum(samples[place::7]) * (1 + place / 7) for place in range(7))
        size = sum(map(abs, samples))
        if math.isfinite(size):
            check.update(sum=total, size=size)
            (self._early if len(self._early) < EARLY_CHECKS else self._late).append(check)

    def describe(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "ranks": self.ranks,
            "made_at": places.describe(self._place),
            "trained_through": self.trained_through,
            "checks": [*self._early[:], *list(self._late)],
        }


def _some_of(parameter: Any) -> Any:
    count = min(parameter.numel(), VALUES_OF_EACH)
    stride = (parameter.numel() - 1) // max(count - 1, 1)
    return parameter.detach().as_strided((count,), (stride,))
