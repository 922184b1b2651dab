"""Whose time a rank's is. A wait is only a symptom, so it goes to what was waited for.

The wait for a batch goes to the lines of the loader workers that were busy meanwhile. The wait for
a slower rank goes to no line here, since that rank's own lines have it. Nor is
`backward()` at fault for a forward line that gives it far more to do than the line itself does.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster_analysis.profiling import backward
from muster_analysis.profiling.intervals import Intervals, Span
from muster_analysis.profiling.loader_work import LoaderWork
from muster_analysis.profiling.recordings import Place, Recording, Stack, own_place
from muster_proto.profile_pb2 import SampledStack

# Frames of these names stand in the stacks for what has none.
LOADER_WORKERS = Place("<loader workers>", 0, "loader workers")
SLOWER_RANKS = Place("<slower ranks>", 0, "waiting for slower ranks")
BACKWARD_PASS = Place("<backward pass>", 0, "the backward pass of")
# Different places at which one rank waits for its loaders.
MAX_WAITS = 8
# A line's backward pass is usually twice its forward. Past these, it is the line's own cost.
BACKWARD_FACTOR, BACKWARD_SHARE = 4, 0.1
# With more Python than this under the backward pass, as in hooks, the samples say it better.
HOOKS_SHARE = 0.05

# The frames, outermost first, and the native function that the last one called.
Path = tuple[tuple[Place, ...], str]


@dataclass
class Blame:
    """Each figure is a share of the rank's time."""

    recording: Recording
    paths: dict[Path, float] = field(default_factory=lambda: collections.defaultdict(float))
    # Of loader workers' paths: work that runs beside the training, but holds up the rest.
    overlapped: dict[Path, float] = field(default_factory=lambda: collections.defaultdict(float))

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
    # While every rank is blocked or communicates, it is the communication that takes the time.
    at_work = Intervals(
        (sample.began, sample.ended)
        for recording in recordings
        for sample in recording.training
        if not _communicates(sample.stack)
    )
    return [_of_rank(recording, at_work) for recording in recordings]


def _communicates(stack: Stack) -> bool:
    return stack.wait == SampledStack.WAIT_PEERS or any(
        place.file.endswith(("/distributed_c10d.py", "/c10d_logger.py"))
        for place in stack.places[-1:]
    )


def _of_rank(recording: Recording, at_work: Intervals) -> Blame:
    blame, length = Blame(recording), recording.length
    fed: dict[Stack, list[Span]] = collections.defaultdict(list)
    own: dict[Stack, int] = collections.defaultdict(int)
    behind: dict[Stack, int] = collections.defaultdict(int)
    for began, ended, stack in recording.in_span(recording.training):
        if stack.wait == SampledStack.WAIT_LOADER:
            fed[stack].append((began, ended))
            continue
        own[stack] += ended - began
        if stack.wait == SampledStack.WAIT_PEERS:
            behind[stack] += at_work.within(began, ended)
    for stack, waited in behind.items():
        own[stack] -= waited
        blame.paths[(*stack.places, SLOWER_RANKS), ""] += waited / length
    for stack, lasted in own.items():
        blame.paths[stack.places, stack.callee] += lasted / length
    if fed:
        _blame_loaders(blame, fed)
    if recording.raw.backward_origins:
        _blame_forward_lines(blame)
    return blame


def _blame_loaders(blame: Blame, fed: dict[Stack, list[Span]]) -> None:
    recording, length = blame.recording, blame.recording.length
    workers = [LoaderWork(recording.in_span(samples)) for samples in recording.loaders]
    any_busy = Intervals(span for worker in workers for span in worker.busy)
    by_loop: dict[tuple[Place, ...], list[Span]] = collections.defaultdict(list)
    for waiting, moments in fed.items():
        by_loop[_up_to_loader(waiting.places)] += moments
    spans = {outer: Intervals(moments) for outer, moments in by_loop.items()}
    for number, outer in enumerate(sorted(spans, key=lambda outer: -spans[outer].total)):
        waits = spans[outer]
        costs = [cost for w in workers if number < MAX_WAITS for cost in w.costs(waits)]
        explained = sum(any_busy.within(*span) for span in waits.spans) if costs else 0
        blame.paths[outer, ""] += (waits.total - explained) / length
        # Workers that were busy at once share the wait.
        scale = explained / length / (sum(cost.waited for cost in costs) or 1)
        for stack, waited, avoidable in costs:
            path = (*outer, LOADER_WORKERS, *stack.places), stack.callee
            blame.paths[path] += waited * scale
            blame.overlapped[path] += (avoidable - waited) * scale


def _blame_forward_lines(blame: Blame) -> None:
    forward: dict[tuple[str, int], float] = collections.defaultdict(float)
    engine, hooks = {}, 0.0
    for (places, callee), share in blame.paths.items():
        if any(map(_is_backward, places[-1:])):
            engine[places, callee] = share
        elif any(map(_is_backward, places)):
            hooks += share * (places[-1] != SLOWER_RANKS)
        elif own := own_place(places):
            forward[own[:2]] += share
    if hooks > HOOKS_SHARE or not (whole := sum(engine.values())):
        return
    for place, (cost, node) in backward.costs(blame.recording, whole).items():
        if cost >= max(BACKWARD_SHARE, BACKWARD_FACTOR * forward[place[:2]]):
            for (places, callee), share in engine.items():
                blame.paths[places, callee] -= cost * share / whole
                blame.paths[(*places, BACKWARD_PASS, place), node] += cost * share / whole


def _is_backward(place: Place) -> bool:
    return "/torch/autograd/" in place.file and "backward" in place.function


def _up_to_loader(places: tuple[Place, ...]) -> tuple[Place, ...]:
    """Without the frames of the queue that the batch comes through."""
    return next(
        (places[: n + 1] for n in range(len(places)) if is_loading(places[n : n + 1])), places
    )
