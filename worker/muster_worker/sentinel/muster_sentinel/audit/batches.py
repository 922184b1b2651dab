"""The shapes of batches, and fingerprints of what they hold."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, Tuple

Shape = Tuple[Tuple[Any, Any], ...]

MAX_TENSORS = 6
# Of each sample in each tensor.
MAX_VALUES = 24
BITS = 0xFFFFFFFF


def tensors_in(batch: Any, kind: type, depth: int = 3) -> list[Any]:
    if isinstance(batch, kind):
        return [batch]
    if isinstance(batch, (list, tuple)):
        items = batch[:MAX_TENSORS]
    elif isinstance(batch, Mapping):
        # A mapping of the user's own may compute its values when asked for them.
        plain = batch.data if isinstance(batch, collections.UserDict) else batch
        items = list(dict.values(plain))[: 2 * MAX_TENSORS] if isinstance(plain, dict) else []
    elif hasattr(type(batch), "__dataclass_fields__"):
        items = list(getattr(batch, "__dict__", {}).values())
    else:
        return []
    found = []
    for item in items:
        if isinstance(item, kind):
            found.append(item)
        elif depth:
            found += tensors_in(item, kind, depth - 1)
    return found[:MAX_TENSORS]


def holds_only(batch: Any, tensors: list[Any]) -> bool:
    """Whether there is nothing beside these tensors in which data could hide."""
    if type(batch) in (list, tuple, dict):
        items = batch.values() if type(batch) is dict else batch
        return all(holds_only(item, tensors) for item in items)
    return batch is None or type(batch) is bool or any(batch is t and t.dim() for t in tensors)


def shape_of(tensors: list[Any]) -> Shape:
    try:
        return tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
    except RuntimeError:
        return ()  # a nested tensor has none


def elements(shape: Shape) -> int:
    total = 0
    for _, sizes in shape:
        count = 1
        for size in sizes:
            count *= size if isinstance(size, int) else 1
        total += count
    return total


def in_words(shape: Shape) -> str:
    return ", ".join(f"{str(dtype).rpartition('.')[2]}{list(sizes)}" for dtype, sizes in shape)


class Shapes:
    """The usual shape of some batches, and the largest."""

    def __init__(self) -> None:
        self._recent: collections.deque[Shape] = collections.deque(maxlen=64)
        self._largest: tuple[int, Shape] = 0, ()
        self._last: Shape = ()

    def add(self, shape: Shape) -> None:
        if shape != self._last:
            self._last, size = shape, elements(shape)
            if size > self._largest[0]:
                self._largest = size, shape
        if shape:
            self._recent.append(shape)

    def describe(self) -> dict[str, Any] | None:
        recent = sorted(list(self._recent), key=elements)  # noqa: C414 (a copy is atomic)
        if not recent:
            return None
        usual = recent[(len(recent) - 1) // 2]
        return {"usual": in_words(usual), "largest": in_words(self._largest[1])}


def some_values(tensor: Any, most_rows: int) -> Any:
    """A view with a row for each sample, whose values are spread over the sample."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    if (rows := tensor.shape[0]) > most_rows:
        rows, tensor = most_rows, tensor[:most_rows]
    width = tensor.numel() // rows
    if tensor.dim() <= 2 and width <= MAX_VALUES:
        return tensor
    # An odd stride does not stay in one column of an image.
    stride = (width // MAX_VALUES) | 1
    if tensor.stride(0) == width and 0 not in tensor.stride():
        return tensor.as_strided((rows, (width - 1) // stride + 1), (width, stride))
    while tensor.dim() > 2:
        tensor = tensor[:, tensor.shape[1] // 2]
    return tensor[:, :: (tensor.shape[1] // MAX_VALUES) | 1]


def fingerprint(values: Any) -> int:
    """Of nested tuples of numbers, whose hash is the same in every process."""
    return hash(values) & BITS


def hashable(rows: list[Any]) -> list[Any]:
    return list(map(tuple, rows)) if rows and isinstance(rows[0], list) else rows
