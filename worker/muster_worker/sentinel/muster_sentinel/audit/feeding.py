"""What the training is fed: batches from loaders, and the inputs of the model."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Hashable
from typing import Any

from . import batches, places
from .devices import Values
from .passes import KEPT_PASSES, MAX_BATCHES, Pass

_PASS = "_muster_pass"
# Batches that a pass may give before any step, and still be looked into.
_BEFORE_A_STEP = 64
_MAX_ACTIVE = 64
# Steps that read no loader, after one has run out, until its batches count as used again.
_REPLAYED_AFTER = 8


class Inputs:
    """Fingerprints of what one model is first called with."""

    def __init__(self) -> None:
        self._prints: list[int] = []
        self._place: places.Place = "", 0
        self._asked = 0
        self._whole = True

    def look(self, given: Any, tensors: list[Any], values: Values) -> None:
        if self._asked >= MAX_BATCHES:
            return
        usable = [t for t in tensors if values.can_read(t) and t.dim() and t.numel()]
        self._asked += 1
        if not self._place[0]:
            self._place = places.user_place()
            reals = any(tensor.is_floating_point() for tensor in usable)
            self._whole = reals and batches.holds_only(given, tensors)
        if len(usable) == len([t for t in tensors if t.dim()]) > 0:
            parts: list[Any] = []
            for tensor in usable:
                deliver = functools.partial(self._add, parts, len(usable))
                values.read(batches.some_values(tensor, 16), deliver)

    def _add(self, parts: list[Any], count: int, rows: list[Any]) -> None:
        parts.append(tuple(batches.hashable(rows)))
        if len(parts) == count:
            self._prints.append(batches.fingerprint(tuple(parts)))

    def describe(self) -> dict[str, Any]:
        place = places.describe(self._place)
        return {"inputs": self._prints[:], "input_at": place, "inputs_whole": self._whole}


class Feeding:
    def __init__(self, torch: Any, values: Values, earlier: Feeding | None) -> None:
        self._torch, self._values = torch, values
        self._made_at: weakref.WeakKeyDictionary[Any, places.Place]
        self._made_at = earlier._made_at if earlier else weakref.WeakKeyDictionary()
        self._active: list[Pass] = []
        self._kept: list[Pass] = []
        self._main: Pass | None = None
        self._workers = self._unfed_steps = 0
        self._epoch_batches = 0
        self.worker_pids: list[int] = []
        self._loaded, self._given = batches.Shapes(), batches.Shapes()
        self._latest: tuple[bool, batches.Shape] = False, ()
        # The loader's batches that went into the last step.
        self.step_batches = 0
        self._input_rows = self._step_rows = 0
        # For recent steps: batches loaded, their samples, and the rows that the model was given.
        self._counts: collections.deque[tuple[int, int, int]] = collections.deque(maxlen=64)
        # The samples loaded and given in so many steps, up to the step that was last looked at.
        self._totals, self._counted_at = (0, 0, 0), 0

    def loader_made(self, loader: Any) -> None:
        if isinstance(loader, Hashable):
            self._made_at[loader] = places.user_place()

    def pass_began(self, iterator: Any, loader: Any, step: int) -> bool:
        """Returns whether its first batches are wanted."""
        known = isinstance(loader, Hashable) and self._made_at.get(loader)
        made_at = known or places.user_place()
        one = vars(iterator)[_PASS] = Pass(loader, made_at, len(self._kept), self._torch)
        one.began_at_step = step
        return one.to_print > 0 and bool(self._torch.is_grad_enabled())

    @staticmethod
    def pass_of(iterator: Any) -> Pass | None:
        found: Pass | None = getattr(iterator, "__dict__", {}).get(_PASS)
        return found

    def note_wait(self, one: Pass) -> None:
        if one not in self._active:
            self._active.append(one)
            del self._active[:-_MAX_ACTIVE]

    def fetched(self, one: Pass, iterator: Any, batch: Any) -> tuple[Any, list[Any], int] | None:
        """Returns the arguments of `look_into`, if this batch's content is wanted."""
        tensors = batches.tensors_in(batch, self._torch.Tensor)
        shape = batches.shape_of(tensors)
        indices = one.indices.popleft() if one.indices else None
        if isinstance(indices, list) and (one.batched or indices):
            size = len(indices)
        else:
            size = shape[0][1][0] if shape and shape[0][1] else 0
        one.count += 1
        one.new_batches += 1
        one.new_samples += size
        if len(one.new_shapes) < _BEFORE_A_STEP:
            one.new_shapes.append(shape)
        if one.count == 1 and one.workers:
            pids = [worker.pid for worker in getattr(iterator, "_workers", ())]
            self.worker_pids = (pids + self.worker_pids)[:256]
        if not self._torch.is_grad_enabled():
            return None
        one.with_grad = True
        # After a rest, indices and batches no longer pair up.
        unbroken = one.count == iterator._num_yielded
        if one.count > one.to_print or one.new_batches > _BEFORE_A_STEP or not unbroken:
            return None
        return indices, [t for t in tensors if not t.is_cuda and self._values.can_read(t)], size

    def ran_out(self, iterator: Any) -> None:
        if one := self.pass_of(iterator):
            one.exhausted = True
            if one is self._main:
                self._epoch_batches = iterator._num_yielded

    def model_called(self, shape: batches.Shape) -> None:
        self._given.add(shape)
        self._input_rows = shape[0][1][0] if shape[0][1] else 0

    def note_last(self, loaded: Any, given: batches.Shape | None) -> None:
        shape = given or batches.shape_of(batches.tensors_in(loaded, self._torch.Tensor))
        self._latest = bool(given), shape

    def backward_began(self) -> None:
        # Only the last call counts, as a model may see two views of one batch.
        self._step_rows, self._input_rows = self._step_rows + self._input_rows, 0

    def step_ended(self, step: int, backwards: int, whole: bool) -> bool:
        """Returns whether the step was only training, with no evaluation in it."""
        active, self._active, previous = self._active, [], self._main
        pure, count, samples, workers = True, 0, 0, 0
        for one in active:
            if not one.feeds(step, backwards, previous):
                pure = pure and not one.new_batches
            elif one.new_batches:
                if not count:
                    self._main, count = one, one.new_batches
                    for shape in one.new_shapes:
                        self._loaded.add(shape)
                samples, workers = samples + one.new_samples, workers + one.workers
                wanted = one.to_print and one.trains and len(self._kept) < KEPT_PASSES
                if wanted and one not in self._kept:
                    self._kept.append(one)
            one.new_batches = one.new_samples = 0
            one.new_shapes, one.with_grad = [], False
        if count:
            self._workers, self._unfed_steps = workers, 0
        elif whole and previous and previous.exhausted and previous.may_be_cycled:
            self._unfed_steps += 1
            if self._unfed_steps == _REPLAYED_AFTER:
                previous.facts["replayed"] = True
        if whole:
            self._count(step, count, samples)
        self._step_rows, self.step_batches = 0, count
        return pure

    def _count(self, step: int, count: int, samples: int) -> None:
        """The steps that the audit rested through are taken to be like the one before them."""
        if self._counts:
            (steps, loaded, given), unseen = self._totals, step - self._counted_at - 1
            _, last_loaded, last_given = self._counts[-1]
            self._totals = (
                steps + unseen + 1,
                loaded + unseen * last_loaded + samples,
                given + unseen * last_given + self._step_rows,
            )
        self._counts.append((count, samples, self._step_rows))
        self._counted_at = step

    def optimizer_changed(self) -> None:
        """Another training may rightly begin with the same order."""
        for one in self._kept:
            one.facts["shuffles"] = False

    def describe(self) -> dict[str, Any]:
        by_model, shape = self._latest
        fields: dict[str, Any] = {
            "loaded": self._loaded.describe(),
            "given": self._given.describe(),
            "latest_shape": batches.in_words(shape),
            "latest_was_given": by_model,
            "passes": [one.describe() for one in self._kept[:]],
        }
        if counts := list(self._counts):
            names = "batches_per_step", "loaded_per_step", "given_per_step"
            fields.update(zip(names, map(_usual, zip(*counts))))
        steps, loaded, given = self._totals
        if steps > 0:
            fields.update(mean_loaded_per_step=loaded / steps, mean_given_per_step=given / steps)
        if main := self._main:
            fields["loader"] = {**main.facts, "workers": self._workers}
            fields["epoch_batches"] = self._epoch_batches or main.length
        return fields


def _usual(values: tuple[int, ...]) -> float:
    """The value that most steps have, which an epoch's short end does not change, or the mean."""
    value, count = collections.Counter(values).most_common(1)[0]
    # Well over half, or steps of two sizes in turn would give whichever came first.
    return value if value and 5 * count >= 3 * len(values) else sum(values) / len(values)
