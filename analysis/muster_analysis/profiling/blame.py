"""Whose time a rank's is. A wait is only a symptom, so it goes to what was waited for.

The wait for a batch goes to the lines of the loader workers that were busy meanwhile. The wait for
a slower rank goes to no line here, since that rank's own lines have it.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster_analysis.profiling.intervals import Intervals
from muster_analysis.profiling.recordings import Place, Recording, Sample, Stack
from muster_proto.profile_pb2 import SampledStack

# Frames of these names stand in the stacks for what has none.
LOADER_WORKERS = Place("<loader workers>", 0, "loader workers")
SLOWER_RANKS = Place("<slower ranks>", 0, "waiting for slower ranks")
# Different stacks in which one rank waits for its loaders.
MAX_WAITS = 32

# The frames, outermost first, and the native function that the last one called.
Path = tuple[tuple[Place, ...], str]


@dataclass
class Blame:
    """Each figure is a share of the rank's time."""

    recording: Recording
    paths: dict[Path, float] = field(default_factory=lambda: collections.defaultdict(float))

    @property
    def peers_share(self) -> float:
        return sum(
            share for (places, _), share in self.paths.items() if SLOWER_RANKS in places[-1:]
        )

    @property
    def data_share(self) -> float:
        return sum(share for (places, _), share in self.paths.items() if is_loading(places))


def is_loading(places: Sequence[Place]) -> bool:
    return any(place.file.endswith("/utils/data/dataloader.py") for place in places)


def assign(recordings: Sequence[Recording]) -> list[Blame]:
    # While every rank is blocked, it is the communication itself that takes the time.
    at_work = Intervals(
        (sample.began, sample.ended)
        for recording in recordings
        for sample in recording.training
        if sample.stack.wait != SampledStack.WAIT_PEERS
    )
    return [_of_rank(recording, at_work) for recording in recordings]


def _of_rank(recording: Recording, at_work: Intervals) -> Blame:
    blame, length = Blame(recording), recording.length
    own: dict[Stack, float] = collections.defaultdict(float)
    behind: dict[Stack, int] = collections.defaultdict(int)
    fed: dict[Stack, list[Sample]] = collections.defaultdict(list)
    for sample in recording.in_span(recording.training):
        began, ended, stack = sample
        own[stack] += ended - began
        if stack.wait == SampledStack.WAIT_PEERS:
            behind[stack] += at_work.within(began, ended)
        elif stack.wait == SampledStack.WAIT_LOADER:
            fed[stack].append(sample)
    for stack, waited in behind.items():
        own[stack] -= waited
        blame.paths[(*stack.places, SLOWER_RANKS), ""] += waited / length
    workers = [_Worker(recording, samples) for samples in recording.loaders] if fed else []
    any_busy = Intervals(span for worker in workers for span in worker.busy.spans)
    for stack in sorted(fed, key=lambda stack: -own[stack])[:MAX_WAITS]:
        waits = fed[stack]
        explained = sum(any_busy.within(wait.began, wait.ended) for wait in waits)
        weights = [sum(w.busy.within(wait.began, wait.ended) for wait in waits) for w in workers]
        own[stack] -= explained
        outer, total = (*_up_to_loader(stack.places), LOADER_WORKERS), sum(weights)
        for worker, weight in zip(workers, weights, strict=True):
            for inner, part in worker.parts.items() if weight else ():
                share = explained / length * weight / total * part
                blame.paths[(*outer, *inner.places), inner.callee] += share
    for stack, lasted in own.items():
        blame.paths[stack.places, stack.callee] += lasted / length
    return blame


class _Worker:
    """All its work counts alike: the part that a wait happens to meet is no more at fault."""

    def __init__(self, recording: Recording, samples: Sequence[Sample]) -> None:
        working = [s for s in recording.in_span(samples) if s.stack.wait != SampledStack.WAIT_IDLE]
        self.busy = Intervals((sample.began, sample.ended) for sample in working)
        self.parts: dict[Stack, float] = collections.defaultdict(float)
        for began, ended, stack in working:
            self.parts[stack] += (ended - began) / self.busy.total


def _up_to_loader(places: tuple[Place, ...]) -> tuple[Place, ...]:
    """Without the frames of the queue that the batch comes through."""
    return next(
        (places[: n + 1] for n in range(len(places)) if is_loading(places[n : n + 1])), places
    )
