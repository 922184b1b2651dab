"""A rank's recording, made safe to read: on one clock, within bounds, and with no bad index."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from muster_analysis.findings.frames import is_library
from muster_proto.finding_pb2 import Frame
from muster_proto.profile_pb2 import Operations, RankRecording, Timeline
from muster_proto.util import text

MAX_FRAMES = 20_000
MAX_STACKS = 5000
MAX_DEPTH = 200
MAX_SAMPLES = 50_000
MAX_LOADERS = 256
MAX_EVENTS = 60_000
MAX_STEPS = 10_001
# A step this many times the usual one held a checkpoint, an evaluation or the like.
PAUSE_FACTOR = 3


class Place(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""

    def frame(self) -> Frame:
        return Frame(file=self.file, line=self.line, function=self.function)


@dataclass(frozen=True, eq=False)
class Stack:
    # Outermost first.
    places: tuple[Place, ...]
    callee: str
    wait: int


class Sample(NamedTuple):
    began: int
    ended: int
    stack: Stack


class Event(NamedTuple):
    """Of torch's profiler, in nanoseconds."""

    began: int
    ended: int
    lane: int
    name: str


def words(untrusted: str, most: int = 200) -> str:
    return text.one_line(untrusted[:most])


def place_of(frame: Frame, source: str = "") -> Place:
    file = text.printable(frame.file[-400:])
    return Place(file, max(frame.line, 0), words(frame.function, 100), words(source, 120))


def own_place(places: Sequence[Place]) -> Place | None:
    """The innermost that is in no library."""
    return next((place for place in reversed(places) if not is_library(place.file)), None)


def samples_of(timeline: Timeline, offset_us: int) -> list[Sample]:
    sources = itertools.chain(timeline.sources, itertools.repeat(""))
    places = list(map(place_of, timeline.frames[:MAX_FRAMES], sources))
    stacks = [
        Stack(
            tuple(places[n] for n in stack.frames[:MAX_DEPTH] if 0 <= n < len(places)),
            words(stack.callee, 60),
            stack.wait,
        )
        for stack in timeline.stacks[:MAX_STACKS]
    ]
    samples, at = [], timeline.began_us + offset_us
    for seen, lasted in zip(timeline.seen[:MAX_SAMPLES], timeline.lasted_us, strict=False):
        if lasted > 0:
            if 0 <= seen < len(stacks):
                samples.append(Sample(at, at + lasted, stacks[seen]))
            at += lasted
    return samples


def events_of(recorded: Operations, offset_us: int) -> list[Event]:
    """The outer of two that begin together comes first."""
    origin = (min(recorded.steps_us, default=0) + offset_us) * 1000
    names = [words(name) for name in recorded.names[:MAX_EVENTS]]
    rows = recorded.start_ns[:MAX_EVENTS], recorded.duration_ns, recorded.lane, recorded.name
    events = [
        Event(origin + start, origin + start + duration, lane, names[name])
        for start, duration, lane, name in zip(*rows, strict=False)
        if 0 <= name < len(names) and duration >= 0
    ]
    return sorted(events, key=lambda event: (event.began, -event.ended))


class Recording:
    """Times are the coordinator's microseconds."""

    def __init__(self, raw: RankRecording) -> None:
        offset = raw.clock_offset_us
        self.raw, self.rank = raw, raw.rank
        self.training = samples_of(raw.training, offset)
        self.loaders = [samples_of(loader, offset) for loader in raw.loaders[:MAX_LOADERS]]
        self.events = events_of(raw.operations, offset)
        self.recorded_steps = sorted({at + offset for at in raw.operations.steps_us[:MAX_STEPS]})
        self.steps = sorted({at + offset for at in raw.steps_us[:MAX_STEPS]})
        self.sampled_until = raw.sampled_until_us + offset
        # The span that the lines' shares are of, and the steps in it.
        self.began = self.ended = self.step_count = 0

    def choose_span(self, disturbed_at: int, *, exact: bool) -> None:
        """From `disturbed_at` on, some rank used tools that slow it, and so its peers."""
        steps = self.steps
        if len(steps) > 2 and not exact:
            steps = steps[:-1] if steps[-2] + steps[-1] > 2 * disturbed_at else steps
            steps = _whole_periods(steps)
        if len(steps) > 1:
            self.began, self.ended, self.step_count = steps[0], steps[-1], len(steps) - 1
        elif self.training:
            self.began = self.training[0].began
            self.ended = max(min(self.training[-1].ended, self.sampled_until), self.began)

    @property
    def length(self) -> int:
        return self.ended - self.began

    @property
    def step_s(self) -> float | None:
        return self.length / self.step_count / 1e6 if self.step_count else None

    def in_span(self, samples: Sequence[Sample]) -> Iterator[Sample]:
        for began, ended, stack in samples:
            if began < self.ended and ended > self.began:
                yield Sample(max(began, self.began), min(ended, self.ended), stack)


def _whole_periods(steps: list[int]) -> list[int]:
    """Work that comes every N steps has its true share only in a multiple of N steps."""
    lengths = [ended - began for began, ended in itertools.pairwise(steps)]
    least = max(PAUSE_FACTOR * statistics.median(lengths), max(lengths) / 2)
    pauses = [number for number, length in enumerate(lengths) if length >= least]
    periods = {later - earlier for earlier, later in itertools.pairwise(pauses)}
    if len(periods) != 1:
        return steps
    [period] = periods
    if pauses[0] >= period or len(lengths) - pauses[-1] > period:  # chance, and no period
        return steps
    return steps[: len(lengths) // period * period + 1]
