"""What a loader worker's stacks have to do with the wait for a batch."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from muster_analysis.profiling.intervals import Intervals
from muster_analysis.profiling.recordings import Place, Sample, Stack, own_place
from muster_proto.profile_pb2 import SampledStack

# A worker that never catches up is still seen idle now and then, as it takes its next indices.
# So it has rested only once its idle moments come to this, beyond such a share of its work.
SHORTEST_REST_US, UNAVOIDABLE_REST = 10_000, 0.1


class Cost(NamedTuple):
    stack: Stack
    # Its part of the wait. These add up to the wait.
    waited: float
    # Its part of what the wait would lose without its line. These may add up to more.
    avoidable: float


@dataclass
class _Stretch:
    """Work with no rest. All of it counts alike: what a wait happens to meet is no more guilty."""

    began: int
    ended: int
    stacks: collections.Counter[Stack] = field(default_factory=collections.Counter)
    lines: collections.Counter[Place | None] = field(default_factory=collections.Counter)


class LoaderWork:
    def __init__(self, samples: Iterable[Sample]) -> None:
        self._stretches: list[_Stretch] = []
        self._lines: dict[Stack, Place | None] = {}
        rested = 0.0
        for began, ended, stack in samples:
            if stack.wait == SampledStack.WAIT_IDLE:
                continue
            rested += began - self._stretches[-1].ended if self._stretches else SHORTEST_REST_US
            if rested >= SHORTEST_REST_US:
                self._stretches.append(_Stretch(began, ended))
                rested = 0
            rested = max(rested - UNAVOIDABLE_REST * (ended - began), 0)
            if stack not in self._lines:
                self._lines[stack] = own_place(stack.places)
            stretch = self._stretches[-1]
            stretch.ended = ended
            stretch.stacks[stack] += ended - began
            stretch.lines[self._lines[stack]] += ended - began

    @property
    def busy(self) -> list[tuple[int, int]]:
        return [(stretch.began, stretch.ended) for stretch in self._stretches]

    def costs(self, waits: Intervals) -> list[Cost]:
        """Without a line, a stretch ends sooner by all of its time, until nobody waits for it."""
        parts: dict[Stack, float] = collections.defaultdict(float)
        avoidable: dict[Stack, float] = collections.defaultdict(float)
        for stretch in self._stretches:
            if waited := waits.within(stretch.began, stretch.ended):
                worked = stretch.stacks.total()
                for stack, lasted in stretch.stacks.items():
                    of_line, part = stretch.lines[self._lines[stack]], waited * lasted / worked
                    parts[stack] += part
                    avoidable[stack] += max(part, min(of_line, waited) * lasted / of_line)
        return [Cost(stack, part, avoidable[stack]) for stack, part in parts.items()]
