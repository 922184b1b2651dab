"""What a rank's memory holds. It reads sizes, and touches no value."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Iterator

from ..audit.optimizers import parameters_of

MAX_NODES = 100_000


class Memory:
    """The fields are those of MemoryParts in profile.proto."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # Bytes, by the part and then by the optimizer.
        self._parts: dict[str, dict[int, int]] = {}
        self._peak: dict[str, int] = {}

    def stepped(self, optimizer: Any) -> None:
        parameters = parameters_of(optimizer)
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        for part, tensors in (
            ("parameters", parameters),
            ("gradients", [parameter.grad for parameter in parameters]),
            ("optimizer_state", [value for state in states for value in state.values()]),
        ):
            sizes = self._parts.setdefault(part, {})
            sizes[id(optimizer)] = max(
                sum(self._sizes(tensors).values()), sizes.get(id(optimizer), 0)
            )
        gpu = next((parameter.device for parameter in parameters if parameter.is_cuda), None)
        if gpu is not None:
            self._peak = {"peak": self._torch.cuda.max_memory_allocated(gpu)}

    def backward_begins(self, losses: Any) -> None:
        saved, leaves = [], []
        for node in _graph(losses if isinstance(losses, (list, tuple)) else [losses]):
            leaves.append(getattr(node, "variable", None))
            for name in _saved_names(node.__class__):
                held = getattr(node, name)
                # Not unpacked, which would make a checkpoint compute it again.
                saved += [one.data for one in (held if isinstance(held, tuple) else [held]) if one]
        frozen = [one for one in saved if isinstance(one, self._torch.nn.Parameter)]
        frozen += [getattr(one, "_base", None) for one in saved]
        weights = self._sizes(
            one for one in leaves + frozen if isinstance(one, self._torch.nn.Parameter)
        )
        total = sum(size for at, size in self._sizes(saved).items() if at not in weights)
        known = self._parts.setdefault("activations", {0: 0})
        known[0] = max(known[0], total)

    def _sizes(self, tensors: Iterable[Any]) -> dict[int, int]:
        sizes = {}
        for tensor in tensors:
            tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's own shard
            if isinstance(tensor, self._torch.Tensor) and tensor.layout == self._torch.strided:
                storage = tensor.untyped_storage()
                sizes[storage._cdata] = storage.nbytes()
        return sizes

    def describe(self) -> dict[str, int]:
        return {**{part: sum(sizes.values()) for part, sizes in self._parts.items()}, **self._peak}


def _graph(losses: Iterable[Any]) -> Iterator[Any]:
    pending = [getattr(loss, "grad_fn", None) for loss in losses]
    seen: set[Any] = set()
    while pending and len(seen) < MAX_NODES:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


@functools.lru_cache(maxsize=512)
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
