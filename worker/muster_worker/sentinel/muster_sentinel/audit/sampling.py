"""Which steps the audit looks at. It rests through the others, and only counts them."""

from __future__ import annotations

from typing import Any

DENSE_STEPS = 128
# After those, step n is looked at with a chance of FADING / n, and never less than RAREST.
FADING, RAREST = 32, 1 / 64

_GOLDEN = 0.6180339887498949


def chance(step: int) -> float:
    return 1.0 if step <= DENSE_STEPS else max(FADING / step, RAREST)


def is_sampled(step: int, share: float = 1.0) -> bool:
    """The same steps on every rank, in a pattern that no periodic work can fall in with.

    With a `share`, only that part of them.
    """
    return step * _GOLDEN % 1 < share * chance(step)


def next_sampled(step: int) -> int:
    """The first from this one on."""
    while not is_sampled(step):
        step += 1
    return step


class Tally:
    """All that the hooks touch while the audit rests.

    A training step empties the processor's caches, so that even a call or two shows in its time.
    """

    __slots__ = (
        "backwards", "data_s", "due", "earlier_data_s", "given", "inputs", "last_restful", "loaded",
        "optimizer", "patience_s", "resting", "stepped_at", "steps", "wary",
    )  # fmt: skip

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.resting = False
        self.steps = self.last_restful = 0
        # Since the last step.
        self.backwards = 0
        # The id of the optimizer whose steps count.
        self.optimizer = 0
        # The latest batch from a loader, and the shape of the model's input if that came later.
        self.loaded: Any = None
        self.given: Any = None
        # The model's input itself, until the backward pass.
        self.inputs: Any = None
        # A recent loss was not finite.
        self.wary = False
        # By perf_counter: the end of the last step, and when the next would hold a pause.
        self.stepped_at = self.due = self.patience_s = 0.0
        # All the time in loaders, and that up to the last step.
        self.data_s = self.earlier_data_s = 0.0
