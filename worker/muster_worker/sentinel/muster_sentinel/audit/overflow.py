"""Losses that are NaN or infinite, and the steps that GradScaler skips."""

from __future__ import annotations

import collections
import functools
import math
import time
from typing import Any, Callable

from . import batches, places
from .devices import Values
from .sampling import Tally

# So many finite losses in a row end a spell of bad ones, unless it has lasted.
RECOVERED = 4
# Bad losses in a row, or in one spell, from which on it has lasted.
LASTING, LASTING_WITH_GAPS = 10, 100
# Batches on the host that are kept while their losses are on the way from a GPU.
KEPT_BATCHES = 2


class BadLosses:
    """Every loss is looked at, since the first bad one is what explains the rest."""

    def __init__(self, torch: Any, values: Values, tally: Tally, alarm: Callable[[], None]) -> None:
        self._torch, self._values, self._tally, self._alarm = torch, values, tally, alarm
        self._spell: dict[str, Any] | None = None
        self._began_at, self._good, self._bad = 0.0, 0, 0
        self._held: collections.deque[list[Any]] = collections.deque()

    def backward_begins(self, loss: Any) -> None:
        tally, values = self._tally, self._values
        inputs, tally.inputs = tally.inputs, None
        if not values.can_read(loss) or loss.numel() != 1:
            return
        moment = tally.steps + 1, tally.backwards
        if not loss.is_cuda:
            self._take(moment, [tally.loaded, inputs], loss.item())
            return
        # To keep the model's inputs would take the GPU's memory.
        held = [[t for t in self._tensors(tally.loaded) if not t.is_cuda], None]
        values.collect()
        self._held.append(held)
        if len(self._held) > KEPT_BATCHES:
            self._held.popleft()[0] = None
        values.read(loss, functools.partial(self._take, moment, held))

    def _take(self, moment: tuple[int, int], held: list[Any], value: Any) -> None:
        (loaded, inputs), held[0], spell = held, None, self._spell
        while isinstance(value, list):
            value = value[0]
        if math.isfinite(value):
            # Under accumulation, the weights take no harm until the step.
            self._good, self._bad = self._good + bool(spell and moment[0] > spell["last_step"]), 0
            if spell and self._good >= RECOVERED:
                self._spell, self._tally.wary = spell if _has_lasted(spell) else None, False
            return
        if spell is None:
            spell = {
                "step": moment[0],
                "backward": moment[1],
                "value": str(value),
                "at": places.describe(places.user_place()),
                "batch_finite": self._are_finite(loaded),
                "inputs_finite": self._are_finite(inputs),
                "count": 0,
                "in_a_row": 0,
            }
            self._began_at = time.monotonic()
        self._good, self._bad, self._tally.wary = 0, self._bad + 1, True
        counts = {"count": spell["count"] + 1, "in_a_row": max(spell["in_a_row"], self._bad)}
        self._spell = {**spell, **counts, "last_step": moment[0]}
        if _has_lasted(self._spell) and not _has_lasted(spell):
            self._alarm()

    def _tensors(self, batch: Any) -> list[Any]:
        return batches.tensors_in(batch, self._torch.Tensor)

    def _are_finite(self, batch: Any) -> bool | None:
        tensors = self._tensors(batch)
        # One with a history is another model's output.
        if not tensors or any(
            t.is_cuda or t.grad_fn or not self._values.can_read(t) for t in tensors
        ):
            return None
        return all(bool(tensor.detach().isfinite().all()) for tensor in tensors)

    def describe(self) -> dict[str, Any] | None:
        spell = self._spell
        return spell and dict(
            spell, age_s=time.monotonic() - self._began_at, goes_on=not self._good
        )


def _has_lasted(spell: dict[str, Any]) -> bool:
    return bool(spell["in_a_row"] >= LASTING or spell["count"] >= LASTING_WITH_GAPS)


class Skips:
    def __init__(self, torch: Any, values: Values, tally: Tally) -> None:
        self._torch, self._values, self._tally = torch, values, tally
        self._count = self._in_a_row = self._first_step = 0
        self._scale = 1.0
        self._place: places.Place = "", 0
        self._longest: dict[str, Any] = {}

    def updating(self, scaler: Any) -> None:
        """GradScaler is about to adjust its scale, and then forgets what it found."""
        tally = self._tally
        scale: Any = getattr(scaler, "_scale", None)
        # A fused optimizer takes its step either way, so its skips are seen from the next look on.
        calm = tally.resting and not tally.backwards and not self._in_a_row and self._scale >= 1
        if calm or not self._values.can_read(scale):
            return
        states = scaler._per_optimizer_states.values()
        found = [flag for state in states for flag in state["found_inf_per_device"].values()]
        flags = [flag.reshape(scale.shape) for flag in found if flag.device == scale.device]
        if not self._place[0]:
            self._place = places.user_place()
        step = tally.steps + bool(tally.backwards)
        self._values.collect()
        both = self._torch.stack([scale, *flags]).flatten()
        self._values.read(both, functools.partial(self._take, step))

    def _take(self, step: int, numbers: list[float]) -> None:
        self._scale = numbers[0] if math.isfinite(numbers[0]) else 0.0
        if not any(numbers[1:]):
            self._in_a_row = 0
            return
        self._first_step = self._first_step if self._in_a_row else step
        self._count, self._in_a_row = self._count + 1, self._in_a_row + 1
        if self._in_a_row >= self._longest.get("in_a_row", 0):
            self._longest = {"in_a_row": self._in_a_row, "first_step": self._first_step}

    def describe(self) -> dict[str, Any] | None:
        if not self._count:
            return None
        place, goes_on = places.describe(self._place), self._in_a_row > 0
        return dict(self._longest, count=self._count, scale=self._scale, at=place, goes_on=goes_on)
