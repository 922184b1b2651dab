"""Timing a step's waits for other ranks: in collectives, and in DDP's backward pass."""

from __future__ import annotations

import sys
from typing import Any, Callable

from ..groups import c10d, members
from .collectives import Source, Sources
from .models import sequence
from .optimizers import parameters_of
from .timing import TimedStep


class Peers:
    def __init__(self) -> None:
        self.sources = Sources()
        # One collective may call another.
        self.in_collective = False
        # The ranks that sum their gradients without DDP, and whose data should therefore differ.
        self.reducers: list[int] | None = None
        self._unawaited: dict[int, Source] = {}
        self._computed: Any = None

    def step_ended(self) -> None:
        self._unawaited.clear()

    def backward_begins(
        self, timed: TimedStep, loss: Any, groups: set[Any], hook: Callable[..., None]
    ) -> Any:
        """`hook` sees to it that `gradients_computed` is called before DDP waits."""
        compiler = sys.modules.get("torch._dynamo.compiled_autograd")
        node = getattr(loss[0] if isinstance(loss, (list, tuple)) else loss, "grad_fn", None)
        if not node or getattr(compiler, "compiled_autograd_enabled", False):
            return None
        self._computed = None
        before = sum(map(sequence, groups)) - len(timed.collectives)
        return timed, node.register_hook(hook), groups, before

    def gradients_computed(self, timed: TimedStep | None) -> None:
        self._computed = timed and timed.mark()

    def backward_ended(self, token: Any, returned: bool) -> None:
        timed, hook, groups, before = token
        hook.remove()
        if self._computed is not None and returned:
            calls = max(sum(map(sequence, groups)) - len(timed.collectives) - before, 0)
            timed.collectives.append((self.sources.ddp, calls, self._computed, timed.mark()))

    def note_reducers(
        self, source: Source, operation: str, args: Any, kwargs: Any, optimizer: Any
    ) -> None:
        """`optimizer` is given between a backward pass and its step."""
        reduces = source.name == "FSDP" and operation.startswith("reduce_scatter")
        if operation == "all_reduce" and optimizer is not None:
            reduces = _is_gradient(args[0] if args else kwargs.get("tensor"), optimizer)
        if reduces:
            groups = [a for a in (*args, *kwargs.values()) if isinstance(a, c10d().ProcessGroup)]
            self.reducers = members(groups[0] if groups else c10d().GroupMember.WORLD)

    def collective_begins(self, timed: TimedStep, source: Source) -> Any:
        self.in_collective = True
        return timed, source, 1, timed.mark()

    def wait_begins(self, timed: TimedStep | None, work: Any) -> Any:
        source = self._unawaited.pop(id(work), None)
        if timed is None or source is None or self.in_collective:
            return None
        return timed, source, 0, timed.mark()

    def collective_ended(self, token: Any, result: Any) -> None:
        timed, source, calls, began = token
        self.in_collective = False
        timed.collectives.append((source, calls, began, timed.mark()))
        if calls and hasattr(result, "wait") and not timed.spoiled:
            self._unawaited[id(result)] = source

    def describe(self) -> dict[str, Any]:
        return {"sources": self.sources.describe(), "reducers": self.reducers or []}


def _is_gradient(tensor: Any, optimizer: Any) -> bool:
    """Whether it is one of the gradients, or all of them in a row."""
    gradients = [parameter.grad for parameter in parameters_of(optimizer)]
    sizes = [gradient.numel() for gradient in gradients if gradient is not None]
    return tensor.numel() == sum(sizes) or any(
        type(g) is type(tensor) and g.data_ptr() == tensor.data_ptr() for g in gradients
    )
