"""One pass over a DataLoader: whether it feeds the training, and with which samples."""

from __future__ import annotations

import collections
import contextlib
import heapq
from typing import Any

from . import batches, places

# The first passes are looked at closely, a few more only for their order, and the rest not at all.
CLOSE_PASSES, KEPT_PASSES = 2, 6
CLOSE_BATCHES, ORDER_BATCHES = 256, 8
MAX_ROWS = 256
MAX_CONTENTS, MAX_LABELLED, MAX_BATCHES = 1024, 128, 48

_RANDOM = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_PLAIN = ("BatchSampler", "DistributedSampler", "RandomSampler", "SequentialSampler")


class Pass:
    def __init__(self, loader: Any, made_at: places.Place, kept: int, torch: Any) -> None:
        """`kept` is how many passes have been kept before this one."""
        self.workers = loader.num_workers
        self.indices: collections.deque[Any] = collections.deque(maxlen=1024)
        self.batched = loader.batch_sampler is not None
        self.exhausted = False
        self.began_at_step = -1
        self.count = 0
        # Since the last step.
        self.new_batches = self.new_samples = 0
        self.with_grad = False
        self.new_shapes: list[batches.Shape] = []
        self.first_step = self.last_step = self.steps = 0
        self.trains = False

        chain = _samplers(loader)
        self.length = _length(chain)
        self.to_print = (
            CLOSE_BATCHES if kept < CLOSE_PASSES else ORDER_BATCHES if kept < KEPT_PASSES else 0
        )
        # itertools.cycle is native, so no frame of its own shows.
        self.may_be_cycled = bool(self.to_print) and places.caller_names("cycle")
        self._iterable = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        self.facts: dict[str, Any] = {
            "made_at": places.describe(made_at),
            "workers": self.workers,
            "persistent": bool(getattr(loader, "persistent_workers", False)),
            "iterable": self._iterable,
            "in_memory": _is_in_memory(loader.dataset, torch),
        }
        if self.to_print:
            self.facts.update(
                _sharding(chain, torch),
                read_at=places.describe(places.user_place()),
                dataset=id(loader.dataset),
                shuffles=_shuffles([loader.dataset] if self._iterable else chain),
            )
        self._close = kept < CLOSE_PASSES
        self._order: list[int] = []
        self._batches: list[int] = []
        self._contents: set[int] = set()
        self._samples = 0
        self._labelled: dict[int, tuple[int, int]] = {}
        self._held: tuple[list[int], list[int], list[int]] = [], [], []
        self._described: tuple[int, dict[str, Any]] = -1, {}

    def feeds(self, step: int, backwards: int, previous: Pass | None) -> bool:
        """Whether the batches since the last step went into this one, and not into an evaluation.

        An evaluation reads many batches, or all, between two steps. A few more than there were
        backward passes are allowed, since some frameworks read ahead. `previous` is the
        pass that last fed a step.
        """
        going_on = self.steps > 0 and self.last_step == step - 1
        if not self.new_batches:
            return self.steps > 0
        few = not self.exhausted and self.new_batches <= 2 * backwards + 2
        fed = self.with_grad and (few or self.steps > 0)
        self.trains |= fed and (going_on or self._begins_anew(previous, step))
        self.first_step, self.last_step = self.first_step or step, step
        self.steps += 1
        return fed

    def _begins_anew(self, previous: Pass | None, step: int) -> bool:
        """As with `next(iter(loader))` in each step."""
        if previous is None or previous.exhausted or previous.first_step != step - 1:
            return False
        return bool(previous.facts["made_at"] == self.facts["made_at"])

    def look_into(self, indices: Any, tensors: list[Any], size: int) -> None:
        plain = isinstance(indices, list) and set(map(type, indices)) == {int}
        numbers = indices if plain else [indices] if type(indices) is int else []
        if self.count <= ORDER_BATCHES:
            self._order += numbers[:MAX_ROWS]
        tensors = [tensor for tensor in tensors if tensor.numel() and tensor.shape[:1] == (size,)]
        views = [batches.some_values(tensor, MAX_ROWS) for tensor in tensors]
        # A few of a padded text's tokens would be mostly padding.
        views += [text[:MAX_ROWS].sum(1, keepdim=True) for text in tensors[:1] if _is_text(text)]
        columns = [batches.hashable(view.tolist()) for view in views]
        if columns == [numbers[:MAX_ROWS]] and not tensors[0].is_floating_point():
            columns = []  # row numbers, perhaps of a shard that each rank holds
        contents = [hash(row) & batches.BITS for row in zip(*columns)]
        if contents and len(self._batches) < MAX_BATCHES:
            self._batches.append(batches.fingerprint(tuple(contents)))
        if not self._close:
            return
        # The last batch is never taken in: samplers pad it with samples that other ranks have.
        numbers_before, contents_before, labels_before = self._held
        self._contents.update(contents_before)
        self._samples += len(contents_before)
        if len(self._labelled) < 64 * MAX_LABELLED:
            self._labelled.update(zip(numbers_before, zip(contents_before, labels_before)))
        labels = next((c for c in columns[1:] if not isinstance(c[0], tuple)), [])
        self._held = numbers, contents, labels

    def describe(self) -> dict[str, Any]:
        progress = self._samples + len(self._batches) + len(self._order)
        if self._described[0] != progress:
            order, contents, labelled = self._order[:], list(self._contents), dict(self._labelled)
            shuffled = len(order) >= 8 and order not in (sorted(order), sorted(order)[::-1])
            fields = {
                "batches": self._batches[:],
                "contents": heapq.nsmallest(MAX_CONTENTS, contents),
                "distinct": len(contents),
                "samples": max(self._samples, len(contents)),
                "labelled": [
                    {"index": index, "content": content, "label": batches.fingerprint((label,))}
                    for index, (content, label) in heapq.nsmallest(MAX_LABELLED, labelled.items())
                    if 0 <= index < 1 << 62
                ],
                "order": [batches.fingerprint((i,)) for i in order[:32]] if shuffled else [],
            }
            self._described = progress, fields
        steps = {"first_step": self.first_step, "exhausted": self.exhausted}
        return {**self.facts, **self._described[1], **steps}


def _is_text(tensor: Any) -> bool:
    wide = tensor.dim() == 2 and tensor.shape[1] > batches.MAX_VALUES
    return bool(wide) and str(tensor.dtype) in ("torch.int64", "torch.int32")


def _is_in_memory(dataset: Any, torch: Any) -> bool:
    if type(dataset) is torch.utils.data.Subset:
        return _is_in_memory(dataset.dataset, torch)
    return type(dataset) in (torch.utils.data.TensorDataset, torch.Tensor, list, range)


def _samplers(loader: Any) -> list[Any]:
    """The loader's sampler, and those that it wraps, outermost first."""
    chain = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while len(chain) < 6:
        own = getattr(chain[-1], "__dict__", {})
        inner = [own[key] for key in ("batch_sampler", "sampler") if own.get(key) is not None]
        if not inner:
            break
        chain.append(inner[0])
    return chain


def _length(chain: list[Any]) -> int:
    """Batches in a pass. Only torch's samplers are asked: another may shuffle to find out."""
    kinds = [type(sampler) for sampler in chain]
    if all(k.__name__ in _PLAIN and k.__module__.startswith("torch.") for k in kinds):
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(chain[0])
    return 0


def _shuffles(owners: list[Any]) -> bool:
    """Whether the order is meant to change from one epoch to the next."""
    for owner in owners:
        shuffle = getattr(owner, "__dict__", {}).get("shuffle")
        if isinstance(shuffle, bool):
            return shuffle
        code = getattr(getattr(type(owner), "set_epoch", None), "__code__", None)
        # Libraries give set_epoch to everything, shuffled or not.
        if code and places.is_users(code.co_filename) and owner is owners[-1]:
            return True
        if any(kind.__name__ in _RANDOM for kind in type(owner).__mro__):
            return True
    return False


def _sharding(chain: list[Any], torch: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {"sampler": type(chain[-1]).__name__}
    sampler = chain[-1]
    if type(sampler) is torch.utils.data.DistributedSampler:
        fields["shard"] = {
            "number": int(sampler.rank),
            "count": int(sampler.num_replicas),
            "seed": int(sampler.seed + sampler.epoch) % (1 << 62) if sampler.shuffle else 0,
            "total": int(sampler.total_size),
        }
    return fields
