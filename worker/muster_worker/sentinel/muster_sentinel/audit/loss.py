"""Sampling the loss that is passed to backward, and undoing what is known of its scaling."""

from __future__ import annotations

import functools
import math
import os
import sys
import weakref
from typing import Any

from . import places
from .devices import Values

MAX_POINTS = 256
# A constant factor that is a power of two, and at least this, can only be a loss scale.
STATIC_SCALE = 128
_MEANS = ("Mean", "NllLoss", "MseLoss", "BinaryCrossEntropy", "SmoothL1", "Huber")


class _Step:
    def __init__(self, number: int, for_curve: bool = True) -> None:
        self.number, self.for_curve = number, for_curve
        self.values: list[float] = []
        # Of each backward pass: what the loss was divided by, or None if that cannot be told.
        self.divisors: list[float | None] = []
        # Whether the backward passes' losses are parts that add up to the step's.
        self.ended = self.in_parts = False


class Loss:
    def __init__(self, values: Values) -> None:
        self._values = values
        # The step and the value, which is None if it was not finite.
        self.latest: tuple[int, float | None] = 0, None
        # The curve keeps one point for so many steps.
        self._every = 1
        self._points: list[tuple[int, float | None]] = []
        self._step: _Step | None = _Step(1)
        self._scaled: tuple[Any, Any] | None = None
        self._undone: set[str] = set()
        self._unknown = ""
        self._last_count = 0
        world = os.environ.get("WORLD_SIZE", "")
        self._world = int(world) if world.isdigit() else 1

    def scaled(self, loss: Any, result: Any) -> None:
        """GradScaler.scale has turned `loss` into `result`."""
        if self._step and result is not loss and self._values.can_read(loss):
            self._scaled = weakref.ref(result), (loss.detach(), _origin(loss.grad_fn))

    def backward_begins(self, loss: Any, weighted: bool) -> None:
        step, scaled, self._scaled = self._step, self._scaled, None
        if step is None:
            return
        if weighted or not self._values.can_read(loss) or loss.numel() != 1:
            self._step = None
            return
        if scaled and scaled[0]() is loss:
            loss, (operation, constant) = scaled[1]
            self._undone.add("GradScaler's scale")
        else:
            operation, constant = _origin(loss.grad_fn)
            if scaled:
                self._unknown = "it was changed after GradScaler scaled it"
        factor, divisor = 1.0, 1.0 if operation.startswith(_MEANS) else None
        if _in_trainer():
            step.in_parts = True
        elif operation == "Div" and constant:
            divisor = constant
        elif operation == "Mul" and constant is None:
            self._unknown = "it is multiplied by a tensor, which may be a loss scale"
        elif operation == "Mul" and constant and constant >= STATIC_SCALE:
            if math.log2(constant).is_integer():
                factor = 1 / constant
                self._undone.add("a constant loss scale")
            else:
                self._unknown = f"it is multiplied by {constant:g}, which may be a loss scale"
        elif operation == "Mul" and constant:
            divisor = 1 / constant
        step.divisors.append(divisor)
        self._values.read(loss, functools.partial(self._add, step, factor))

    def was_divided_by(self, count: int) -> bool:
        divisors = self._step.divisors if self._step else []
        return bool(divisors) and all(d and abs(d - count) < 1e-6 for d in divisors)

    def skip_step(self) -> None:
        """GradScaler has skipped it, so its losses are no part of the next."""
        self._step = self._step and _Step(self._step.number, self._step.for_curve)

    def step_ended(
        self, number: int, several_optimizers: bool, sample_next: bool, read_next: bool
    ) -> None:
        """With only `read_next`, the next loss is read for `latest`, and stays off the curve."""
        if step := self._step:
            step.ended = True
            if several_optimizers and len(step.divisors) > 1:
                self._unknown = "it mixes the losses of several optimizers"
            self._finish(step)
        last = self._points[-1][0] if self._points else -self._every
        wanted = sample_next and (number + 1) // self._every > last // self._every
        self._step = _Step(number + 1, wanted) if wanted or read_next else None

    def _add(self, step: _Step, factor: float, value: Any) -> None:
        while isinstance(value, list):
            value = value[0]
        step.values.append(value * factor)
        self._finish(step)

    def _finish(self, step: _Step) -> None:
        count = len(step.divisors)
        if not step.ended or not count or len(step.values) < count:
            return
        value, usual, self._last_count = sum(step.values) / count, self._last_count, count
        divisor = step.divisors[0] if len(set(step.divisors)) == 1 else None
        # An epoch's last step can be short.
        divided = divisor is not None and divisor > 1 and abs(divisor - count) < 1e-6
        name = f"the division by {divisor or 0:g} for accumulation"
        if step.in_parts:
            value *= count
            self._undone.update(["the Trainer's division for accumulation"] * (count > 1))
        elif divisor and (divided or name in self._undone):
            value *= divisor
            self._undone.add(name)
        elif count > 1 and divisor != 1:
            if count != usual:
                return
            self._unknown = f"a step has {count} backward passes, whose weights are unknown"
        elif (
            divisor
            and self._world > 1
            and self._world in (round(divisor, 6), round(1 / divisor, 6))
        ):
            self._unknown = "its weight may follow the number of ranks"
        self.latest = step.number, value if math.isfinite(value) else None
        if not step.for_curve:
            return
        points = [*self._points, self.latest]
        while len(points) > MAX_POINTS:
            self._every *= 2
            points = sorted({point[0] // self._every: point for point in points[::-1]}.values())
        self._points = points

    def describe(self) -> dict[str, Any] | None:
        if not self._points:
            return None
        undone = " and ".join(sorted(self._undone.copy())[:4])
        return {
            "points": [{"step": step, "loss": loss} for step, loss in self._points],
            "scaling_known": not self._unknown,
            "scaling": self._unknown or (undone and f"{undone} undone"),
        }


def _in_trainer() -> bool:
    """Hugging Face's weighs each batch by its tokens or its share, and logs the sum."""
    loaded = "transformers.trainer" in sys.modules
    return loaded and places.called_from("/transformers/trainer.py", "training_step")


def _origin(node: Any) -> tuple[str, float | None]:
    """The operation that made a loss, and its other operand if that is a constant on the host."""
    operation = type(node).__name__.partition("Backward")[0]
    if operation not in ("Mul", "Div"):
        return operation, None
    inputs = [function for function, _ in node.next_functions]
    if len(inputs) > 1 and inputs[1] is not None:
        return "", None  # the loss is the second operand, or both are part of it
    other: Any = getattr(node, "_saved_other", None)
    if hasattr(other, "device"):
        other = other.item() if other.device.type == "cpu" and other.numel() == 1 else None
    if other == 1:
        return _origin(inputs[0])  # frameworks divide by the accumulation even when it is one
    return operation, float(other) if isinstance(other, (int, float)) else None
