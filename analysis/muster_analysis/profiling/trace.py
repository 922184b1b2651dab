"""All ranks on one clock, in Chrome's trace event format, which Perfetto opens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from muster_analysis.findings.frames import is_library
from muster_analysis.profiling.recordings import Place, Recording, Sample
from muster_proto.profile_pb2 import RankRecording

Record = dict[str, Any]


def trace_of(raws: Sequence[RankRecording]) -> Record:
    recordings = [Recording(raw) for raw in sorted(raws, key=lambda raw: raw.rank)]
    origin = min((one.training[0].began for one in recordings if one.training), default=0)
    events = [event for one in recordings if one.training for event in _of_rank(one, origin)]
    return {"displayTimeUnit": "ms", "beganAt": origin / 1e6, "traceEvents": events}


def _of_rank(recording: Recording, origin: int) -> Iterator[Record]:
    # Perfetto takes 0 for the kernel's own, and wants a thread's number to be unique.
    pid = recording.rank + 1
    yield {
        "ph": "M",
        "name": "process_name",
        "pid": pid,
        "args": {"name": f"rank {recording.rank}"},
    }
    yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
    for number, (name, slices) in enumerate(_tracks(recording)):
        track = {"pid": pid, "tid": 1000 * pid + number}
        if slices:
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
        for began_ns, ended_ns, label in sorted(slices, key=lambda one: (one[0], -one[1])):
            times = {"ts": (began_ns - 1000 * origin) / 1000, "dur": (ended_ns - began_ns) / 1000}
            yield {"ph": "X", "name": label, **track, **times}


def _tracks(recording: Recording) -> Iterator[tuple[str, list[tuple[int, int, str]]]]:
    steps = [
        (1000 * began, 1000 * ended, name)
        for name, marks in (("step", recording.steps), ("recorded step", recording.recorded_steps))
        for began, ended in itertools.pairwise(marks)
    ]
    yield "steps", steps
    yield "training thread", list(_nested(recording.training))
    for lane in sorted({event.lane for event in recording.events}, key=lambda n: (n < 0, abs(n)))[
        :256
    ]:
        name = f"GPU stream {-1 - lane}" if lane < 0 else f"operators, thread {lane}"
        yield name, [(e.began, e.ended, e.name) for e in recording.events if e.lane == lane]
    for number, samples in enumerate(recording.loaders):
        yield f"loader worker {number}", list(_nested(samples))


def _nested(samples: Sequence[Sample]) -> Iterator[tuple[int, int, str]]:
    """A frame lasts for as long as one sample after another shows it. The outer come first."""
    slices: list[tuple[int, int, int, str]] = []
    open_since: list[tuple[str, int]] = []
    end = samples[-1].ended if samples else 0
    stacks = {stack: _labels(stack.places, stack.callee) for stack in {s.stack for s in samples}}
    for at, labels in (*((sample.began, stacks[sample.stack]) for sample in samples), (end, [])):
        while [label for label, _ in open_since] != labels[: len(open_since)]:
            label, since = open_since.pop()
            slices.append((since, len(open_since), at, label))
        open_since += [(label, at) for label in labels[len(open_since) :]]
    return ((1000 * began, 1000 * ended, label) for began, _, ended, label in sorted(slices))


def _labels(places: Sequence[Place], callee: str) -> list[str]:
    labels = [
        place.function
        if is_library(place.file)
        else f"{place.function} {place.file.rpartition('/')[2]}:{place.line}"
        for place in places
    ]
    return [*labels, callee] if callee else labels
