"""What torch's profiler says: the costliest operators, and how a GPU's step divides."""

import collections
import re
import statistics
from collections.abc import Callable, Sequence

from muster_analysis.profiling.intervals import Intervals
from muster_analysis.profiling.recordings import Event, Recording
from muster_proto.profile_pb2 import GpuTime, Operator

MAX_OPERATORS = 12
LEAST_SHARE = 0.005
SAMPLED_NS = 3_000_000
BACKWARD_NODE = "autograd::engine::evaluate_function: "

# Operators whose result, or its size, the host needs.
_READS = {"aten::item", "aten::is_nonzero", "aten::nonzero", "aten::index", "aten::masked_select"}
_COMMUNICATION = re.compile(r"(?:void )?nccl", re.IGNORECASE)
_COPY = re.compile(r"Mem(?:cpy|set)")
# CUPTI lists these on a stream, though nothing runs.
_WAIT = re.compile(r"(?:Context|Stream|Event) Sync|Stream Wait Event")
# cuBLAS's and CUTLASS's kernels that multiply on the ordinary cores.
_FLOAT32_PRODUCT = re.compile(r"sgemm|gemm_f32f32_f32f32_f32")


def is_kernel(event: Event) -> bool:
    return event.lane < 0 and not (_COPY.match(event.name) or _WAIT.match(event.name))


def is_compute(event: Event) -> bool:
    return is_kernel(event) and not _COMMUNICATION.match(event.name)


def is_unpinned_copy(event: Event) -> bool:
    return event.lane < 0 and event.name.startswith("Memcpy HtoD (Pageable")


def is_float32_product(event: Event) -> bool:
    return event.lane < 0 and bool(_FLOAT32_PRODUCT.search(event.name))


def steps_in(recording: Recording) -> int:
    return max(len(recording.recorded_steps) - 1, 0)


def seconds_per_step(recording: Recording, wanted: Callable[[Event], bool]) -> float:
    """For how long at least one such event ran."""
    spans = Intervals((event.began, event.ended) for event in recording.events if wanted(event))
    return spans.total / 1e9 / max(steps_in(recording), 1)


def gpu_time(recording: Recording) -> GpuTime | None:
    """The profiler slows the host and not the kernels, so the gaps are of an undisturbed step."""
    if not (steps_in(recording) and recording.step_s and any(map(is_kernel, recording.events))):
        return None
    compute = seconds_per_step(recording, is_compute)
    copying = seconds_per_step(
        recording, lambda e: is_compute(e) or (e.lane < 0 and bool(_COPY.match(e.name)))
    )
    busy = seconds_per_step(recording, lambda e: e.lane < 0 and not _WAIT.match(e.name))
    # A collective's kernel also waits for its peers' hosts, which the profiler slows.
    communication = min(busy - copying, max(recording.step_s - copying, 0))
    return GpuTime(
        compute_s=compute,
        copies_s=copying - compute,
        communication_s=communication,
        idle_s=max(recording.step_s - busy, 0),
    )


def waits_for_values(recording: Recording) -> list[int]:
    """The middles, in microseconds, of those that were long enough to be sampled."""
    reading = Intervals((e.began, e.ended) for e in recording.events if e.name in _READS)
    return [
        (event.began + event.ended) // 2000
        for event in recording.events
        if event.name == "cudaStreamSynchronize"
        and reading.within(event.began, event.ended) >= SAMPLED_NS
    ]


def usual_kernel_s(recording: Recording) -> float:
    lengths = [event.ended - event.began for event in recording.events if is_compute(event)]
    return statistics.median(lengths) / 1e9 if lengths else 0.0


def costliest(recordings: Sequence[Recording]) -> list[Operator]:
    """Of the host and of the GPU, each by its share of the recorded steps."""
    recorded = [recording for recording in recordings if steps_in(recording)]
    shares: dict[tuple[bool, str], float] = collections.defaultdict(float)
    calls: dict[tuple[bool, str], float] = collections.defaultdict(float)
    for recording in recorded:
        length_ns = (recording.recorded_steps[-1] - recording.recorded_steps[0]) * 1000
        for event, own_ns in _own_times(recording.events):
            if not _WAIT.match(event.name):
                key = event.lane < 0, _short(event.name)
                shares[key] += own_ns / length_ns / len(recorded)
                calls[key] += 1 / steps_in(recording) / len(recorded)
    found = []
    for on_gpu in (True, False):
        keys = [key for key in shares if key[0] == on_gpu and shares[key] >= LEAST_SHARE]
        found += [
            Operator(name=key[1], on_gpu=on_gpu, share=shares[key], calls_per_step=calls[key])
            for key in sorted(keys, key=lambda key: -shares[key])[:MAX_OPERATORS]
        ]
    return found


def _own_times(events: Sequence[Event]) -> list[tuple[Event, int]]:
    """Less that of the events within each, on its thread."""
    own = [event.ended - event.began for event in events]
    open_on: dict[int, list[int]] = collections.defaultdict(list)
    for number, event in enumerate(events):
        outer = open_on[event.lane]
        while outer and events[outer[-1]].ended < event.ended:
            outer.pop()
        if outer and event.lane >= 0:
            own[outer[-1]] -= event.ended - event.began
        outer.append(number)
    return [(event, max(own_ns, 0)) for event, own_ns in zip(events, own, strict=True)]


def _short(name: str) -> str:
    """Without a kernel's arguments, and without the words that torch puts before a name."""
    if name.startswith("void "):
        name = re.split(r"[<(]", name[5:].replace("(anonymous namespace)::", ""))[0]
    if name.startswith("enumerate(DataLoader)#"):
        return "DataLoader"
    return name.rpartition("#")[2].removeprefix(BACKWARD_NODE)
