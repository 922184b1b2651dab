"""The wrapped models, and checksums of DDP's parameters."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any

from ..groups import members
from . import places, sampling
from .buffers import Buffers
from .devices import Values, checksum, some_of
from .feeding import Inputs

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


def moment(ddp: Any, step: int) -> dict[str, int]:
    """Under join(), ranks reach the same step at different times. The sequence tells them apart."""
    return {"step": step, "sequence": sequence(getattr(ddp, "process_group", None))}


class Replica:
    def __init__(self, ddp: Any, number: int, step: int) -> None:
        self.model, self._module = weakref.ref(ddp), weakref.ref(ddp.module)
        self.ranks = members(ddp.process_group)
        self.trained_through, self.made_at_step = False, step
        self.buffers, self.inputs = Buffers(), Inputs()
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
        shared = [p for p in shared if p.device == shared[0].device and p.numel()]
        samples = [some_of(parameter, VALUES_OF_EACH) for parameter in shared]
        if samples:
            values.read(torch.cat(samples), functools.partial(self._add, moment(ddp, step)))

    def check_buffers(self, step: int, values: Values) -> None:
        if self.buffers.are_due(step):
            self.buffers.check(self.model(), moment(self.model(), step), values)

    def _add(self, check: dict[str, Any], samples: list[float]) -> None:
        if sums := checksum(samples):
            check.update(sums)
            (self._early if len(self._early) < EARLY_CHECKS else self._late).append(check)

    def describe(self) -> dict[str, Any]:
        return {
            "number": self._number,
            "ranks": self.ranks,
            "made_at": places.describe(self._place),
            "trained_through": self.trained_through,
            "checks": [*self._early[:], *list(self._late)],
            "buffers": self.buffers.describe(),
            **self.inputs.describe(),
        }


class Replicas:
    def __init__(self) -> None:
        self.live: list[Replica] = []
        self._made = 0

    def add(self, ddp: Any, step: int) -> None:
        live = [replica for replica in self.live if replica.model() is not None]
        self.live = [*live[: MAX_MODELS - 1], Replica(ddp, self._made, step)]
        self._made += 1

    def keep_new(self, step: int) -> None:
        """Those that were made for a training that begins after this step."""
        self.live = [r for r in self.live if r.made_at_step == step and not r.trained_through]

    def groups(self) -> set[Any]:
        ddps = [replica.model() for replica in self.live]
        return {ddp.process_group for ddp in ddps if ddp is not None}
