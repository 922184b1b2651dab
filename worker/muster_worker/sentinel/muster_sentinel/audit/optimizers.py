"""Whose steps count, and where one training ends and the next begins."""

from __future__ import annotations

import weakref
from typing import Any, Callable

from . import places

# Steps of other optimizers, each after a backward pass, until the first counts as retired.
RETIRED_AFTER = 20
# With fewer steps, a model that is made anew is part of an inner loop or of a warm-up.
SHORTEST_TRAINING = 20


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Optimizers:
    def __init__(self) -> None:
        self.counted: Callable[[], Any] = lambda: None
        self._made_by: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        # Of the one that is counted.
        self._maker: Any = None
        self._parameters: list[weakref.ref[Any]] = []
        self.rival_steps = self._rival_backwards = self.rival_at = 0

    def begins_a_training(self, made: Any, steps: int) -> bool:
        """Whether a new optimizer is for a model that takes the last one's place, as in a sweep.

        The last one may live on until the next collection of garbage. The same lines then tell.
        """
        maker = self._made_by[made] = places.user_stack()
        if steps < SHORTEST_TRAINING:
            return False
        old = {id(parameter) for ref in self._parameters if (parameter := ref()) is not None}
        return not old or (maker == self._maker and old.isdisjoint(map(id, parameters_of(made))))

    def retire(self) -> None:
        self.counted, self.rival_steps = lambda: None, 0

    def steps_of_successor(self, steps: int, backwards: int) -> int:
        """Another optimizer has stepped. Returns how often, once it takes over, and else zero."""
        if self.counted() is None:
            return 1
        if self.rival_at != steps:
            self.rival_at, self.rival_steps, self._rival_backwards = steps, 0, 0
        self.rival_steps += backwards > self._rival_backwards
        self._rival_backwards = backwards
        return self.rival_steps if self.rival_steps >= RETIRED_AFTER else 0

    def count(self, optimizer: Any) -> None:
        self.counted, self.rival_steps = weakref.ref(optimizer), 0
        self._maker = self._made_by.get(optimizer)
        self._parameters = [weakref.ref(parameter) for parameter in parameters_of(optimizer)]
