"""Gradients that zero_grad clears before any step has used them.

Many methods do that on purpose, once they have read the gradients: adversarial training, SAM,
clipping for each sample. So a step counts only if it also looks like plain accumulation.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

from . import places

RECENT_STEPS = 32


class Discards:
    def __init__(self) -> None:
        # Of recent steps: the backward passes, and how many of them were lost.
        self._recent: collections.deque[tuple[int, int]] = collections.deque(maxlen=RECENT_STEPS)
        self._place: places.Place = "", 0
        # The first and the last parameter that had a gradient.
        self._probes: list[weakref.ref[Any]] = []
        self._begin_step()

    def _begin_step(self) -> None:
        self._lost = 0
        self._excused = False
        self._callers: set[tuple[places.Place, ...]] = set()
        # The gradients as the last backward pass, or zero_grad, left them.
        self._left: list[tuple[Any, int]] = []

    def excuse_step(self) -> None:
        """Another optimizer has stepped, or GradScaler has skipped."""
        self._excused = True

    def backward_ended(self) -> None:
        if self._probes:  # a script that has never cleared any pays nothing
            self._callers.add(places.user_stack())
            self._left = self._gradients()

    def clearing(self, optimizer: Any, backwards: int) -> Any:
        if optimizer is None or backwards <= self._lost or self._excused:
            return None
        # As an optimizer with a closure does, and one that tidies up after itself.
        if places.called_from("/torch/optim/optimizer.py", "wrapper"):
            return None
        groups = optimizer.param_groups
        having = [p for group in groups for p in group["params"] if p.grad is not None]
        self._probes = [weakref.ref(p) for p in having[:1] + having[-1:]]
        return (backwards, self._gradients()) if having else None

    def cleared(self, token: Any) -> None:
        backwards, before = token
        after = self._gradients()
        if not any(map(_is_same, before, after)):
            self._lost, self._left, self._place = backwards, after, places.user_place()

    def step_ended(self, backwards: int, divided: bool, batches: int) -> None:
        """`divided` says that each loss was divided by the number of backward passes."""
        lost = 0 if self._excused else min(self._lost, backwards)
        if lost:
            pairs = list(zip(self._left, self._gradients()))
            untouched = all(_is_same(*pair) for pair in pairs)
            # Clipping changes them in place. Gradients that the script worked out are new tensors.
            kept = all(old[0] and new[0] and old[0]() is new[0]() for old, new in pairs)
            # Several passes over one batch are a method's own, and not accumulation.
            alike = len(self._callers) == 1 and (batches == backwards if batches else untouched)
            plain = untouched if lost == backwards else kept and (divided or alike)
            lost *= plain
        self._recent.append((backwards, lost))
        self._begin_step()

    def _gradients(self) -> list[tuple[Any, int]]:
        gradients = [getattr(probe(), "grad", None) for probe in self._probes]
        return [(None, 0) if g is None else (weakref.ref(g), g._version) for g in gradients]

    def describe(self) -> dict[str, Any] | None:
        recent = list(self._recent)
        losing = collections.Counter(step for step in recent if step[1])
        if not losing:
            return None
        (backwards, lost), _ = losing.most_common(1)[0]
        return {
            "backwards": backwards,
            "lost": lost,
            "steps": sum(losing.values()),
            "of_steps": len(recent),
            "at": places.describe(self._place),
        }


def _is_same(old: tuple[Any, int], new: tuple[Any, int]) -> bool:
    if old[0] is None or new[0] is None:
        return old[0] is new[0]
    return old[0]() is new[0]() and old[1] == new[1]
