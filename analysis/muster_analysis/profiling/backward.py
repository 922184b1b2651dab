"""Forward lines that are cheap themselves, and make the backward pass slow."""

import collections
import statistics
from typing import NamedTuple

from muster_analysis.profiling import operators
from muster_analysis.profiling.recordings import Place, Recording, place_of, words

MAX_ORIGINS = 400
# With less of the GPU's step idle, the host's time in a node may be a wait for earlier kernels.
HOST_BOUND_SHARE = 0.5


class Cost(NamedTuple):
    # Of the rank's time.
    share: float
    # The kind of node that takes most of it.
    node: str


def costs(recording: Recording, sampled_share: float) -> dict[Place, Cost]:
    """By forward line. Torch's profiler slows the nodes, so they get `sampled_share` at most.

    One step told which lines made each kind of node. The times are of later steps, since that one
    was traced, and the lower median, since a single pause would pass for a slow node.
    """
    usual_ns = _usual_ns(recording)
    if not (usual_ns and recording.step_s and _is_host_bound(recording)):
        return {}
    per_ns = min(1e-9 / recording.step_s, sampled_share / sum(usual_ns.values()))
    origins = [one for one in recording.raw.backward_origins[:MAX_ORIGINS] if one.duration_ns > 0]
    traced_ns: collections.Counter[str] = collections.Counter()
    for origin in origins:
        traced_ns[origin.node] += origin.duration_ns
    lines: dict[Place, dict[str, float]] = collections.defaultdict(dict)
    for origin in origins:
        if origin.at.file:
            node, part = words(origin.node), origin.duration_ns / traced_ns[origin.node]
            lines[place_of(origin.at, origin.source)][node] = part * usual_ns.get(node, 0) * per_ns
    return {
        place: Cost(sum(nodes.values()), max(nodes, key=nodes.__getitem__))
        for place, nodes in lines.items()
    }


def _usual_ns(recording: Recording) -> dict[str, int]:
    """What each kind of node takes in a step."""
    steps = [at * 1000 for at in recording.recorded_steps]
    nodes = (event for event in recording.events if event.name.startswith(operators.BACKWARD_NODE))
    lengths: dict[str, list[int]] = collections.defaultdict(lambda: [0] * (len(steps) - 1))
    step = 0
    for event in nodes if len(steps) > 1 else ():
        while step < len(steps) - 2 and event.began >= steps[step + 1]:
            step += 1
        lengths[event.name.removeprefix(operators.BACKWARD_NODE)][step] += event.ended - event.began
    usual = {node: statistics.median_low(each) for node, each in lengths.items()}
    return {node: length for node, length in usual.items() if length}


def _is_host_bound(recording: Recording) -> bool:
    if not recording.raw.gpu_generation:
        return True
    gpu = operators.gpu_time(recording)
    return bool(gpu and gpu.idle_s >= HOST_BOUND_SHARE * (recording.step_s or 0))
