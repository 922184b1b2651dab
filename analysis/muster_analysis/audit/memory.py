"""What fills a GPU's memory."""

import collections
import statistics
from collections.abc import Iterator

from muster_analysis.audit.measured import Measured
from muster_analysis.findings import WARNING, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text
from muster_proto.util.quantities import size

UNEVEN, LEAST_EXCESS_BYTES = 1.3, 1 << 30
# Until then, ranks with batches of varying size have not all met a large one.
SETTLED_STEPS = 50


def findings(job: Measured) -> Iterator[Finding]:
    for index in job.nodes:
        yield from _stray_contexts(job, index)
        yield from _imbalance(job, index)


def _stray_contexts(job: Measured, index: int) -> Iterator[Finding]:
    # With those that have made no step, since the lack of memory may be why.
    ranks = {n: rank for n, rank in job.ranks.items() if job.node_of[n] == index}
    owned = {gpu for rank in ranks.values() for gpu in rank.gpus}
    guests: dict[int, list[int]] = collections.defaultdict(list)
    held = 0
    for number, rank in ranks.items():
        for context in rank.contexts if rank.gpus and not rank.data_parallel.gpus else ():
            if context.gpu in owned and context.gpu not in rank.gpus:
                guests[context.gpu].append(number)
                held += context.reserved_bytes
    if not guests:
        return
    blamed = sorted({number for numbers in guests.values() for number in numbers})
    evidence = [f"their tensors there took up to {size(held)}"] if held >= 1 << 26 else []
    yield finding(
        "stray-context",
        WARNING,
        f"{text.numbered('rank', blamed)} also {'holds' if len(blamed) == 1 else 'hold'} a CUDA "
        f"context on {text.numbered('GPU', guests)}, where another rank trains",
        ranks=blamed,
        gpus=sorted(guests),
        evidence=evidence + _peaks(job, index),
        node=job.node_name(index),
    )


def _imbalance(job: Measured, index: int) -> Iterator[Finding]:
    ranks = job.on_node(index)
    # The stages of a model that is split by hand are uneven by design.
    replicated = {
        number: rank
        for number, rank in ranks.items()
        if rank.data_parallel.gpus or (len(rank.gpus) == 1 and (rank.replicas or rank.reducers))
    }
    peaks: dict[int, int] = collections.defaultdict(int)
    for rank in replicated.values():
        for context in rank.contexts:
            peaks[context.gpu] += context.allocated_bytes
    settled = job.ended or all(rank.steps >= SETTLED_STEPS for rank in ranks.values())
    # A context with no tensors says nothing of how the work is shared.
    peaks = {gpu: peak for gpu, peak in peaks.items() if peak > 0}
    if len(peaks) < 2 or not settled:
        return
    gpu = max(peaks, key=lambda number: peaks[number])
    usual = statistics.median(peak for number, peak in peaks.items() if number != gpu)
    if peaks[gpu] < UNEVEN * usual or peaks[gpu] - usual < LEAST_EXCESS_BYTES:
        return
    blamed = [number for number, rank in replicated.items() if gpu in rank.gpus]
    remedy, evidence = "", _peaks(job, index)
    if any(rank.data_parallel.gpus for rank in replicated.values()):
        remedy = "DataParallel gathers all outputs on the first GPU. Use DistributedDataParallel."
    for number in blamed:
        shapes = ranks[number].feed.loaded
        if shapes.largest != shapes.usual:
            evidence.append(
                f"rank {number}'s largest batch was {shapes.largest[:300]}, and its usual one "
                f"{shapes.usual[:300]}"
            )
    yield finding(
        "memory-imbalance",
        WARNING,
        f"tensors took up to {size(peaks[gpu])} on GPU {gpu}, against {size(usual)} on the others",
        remedy=remedy,
        ranks=blamed,
        gpus=[gpu],
        evidence=evidence,
        node=job.node_name(index),
    )


def _peaks(job: Measured, index: int) -> list[str]:
    return [
        f"GPU {gpu.index}: up to {size(gpu.peak_bytes)} in use"
        for gpu in job.nodes[index].gpus
        if gpu.HasField("peak_bytes")
    ]


def add_batch(oom: Finding, job: Measured) -> None:
    """Set the batch that a rank held when its GPU ran out beside its usual one."""
    for number in oom.ranks:
        if number not in job.ranks or not (feed := job.ranks[number].feed).latest_shape:
            continue
        shapes = feed.given if feed.latest_was_given else feed.loaded
        latest, usual = feed.latest_shape[:300], shapes.usual[:300]
        if not job.ranks[number].steps or not usual:
            said = f"rank {number} failed before its first step ended, on a batch of {latest}"
        elif latest == usual:
            said = f"rank {number}'s batch had the usual shape, {usual}"
            oom.remedy = (
                "A batch of this size fitted before. Look for tensors that are kept from step to "
                "step, such as a loss summed without .item(), and for another process on that GPU."
            )
        else:
            said = f"rank {number}'s batch was {latest}, where the usual one is {usual}"
            oom.remedy = "Cap the size of a sample, or make batches by total size and not by count."
        oom.summary += f" {text.sentence(said)}"
        return
