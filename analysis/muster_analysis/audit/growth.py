"""Memory that grows with each step, on the host or on a GPU.

Caches and replay buffers grow too, until they are full. So growth must be steady, must outlast
what a cache of the dataset would need, and must be on its way to a limit.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from muster_analysis.audit.measured import Measured, steps_per_epoch
from muster_analysis.findings import WARNING, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.measures_pb2 import MemoryPoint, RankMeasures
from muster_proto.util import text
from muster_proto.util.quantities import size

LEAST_STEPS, LEAST_BYTES = 48, 32 << 20
# Each of so many parts of the latest steps must grow at this share of their mean rate.
PARTS, STEADY = 3, 0.6
# A rate that falls from part to part, down to this share of the first, is levelling off.
SLOWING = 0.7
# Until so few of an epoch's samples are new to a rank, a cache of them looks like a leak.
FRESH = 0.3
# A leak allocates as it goes: at least this share of its growth.
NEWLY_ALLOCATED = 0.25
# A running job is given this long to level off, unless it would not last as long again.
PATIENCE_S = 60.0
HORIZON_S = 48 * 3600.0
_FIELDS = {"host_bytes": "on the host", "gpu_bytes": "on the GPU"}


@dataclass(frozen=True)
class _Growth:
    first: MemoryPoint
    last: MemoryPoint
    field: str

    @property
    def bytes(self) -> int:
        return int(getattr(self.last, self.field) - getattr(self.first, self.field))

    @property
    def steps(self) -> int:
        return self.last.step - self.first.step

    @property
    def seconds(self) -> float:
        return self.last.at_s - self.first.at_s

    @property
    def each_step(self) -> float:
        return self.bytes / max(self.steps, 1)


def findings(job: Measured) -> Iterator[Finding]:
    for field in reversed(_FIELDS):
        growing = {n: g for n, rank in job.training.items() if (g := _steady(rank.growth, field))}
        left = {number: _steps_left(job, number, growing) for number in growing}
        leaking = {n: g for n, g in growing.items() if _is_leak(job, job.ranks[n], g, left[n])}
        if leaking:
            yield _finding(job, leaking, left)


def _steady(points: Sequence[MemoryPoint], field: str) -> _Growth | None:
    """Over the latter half of the steps, or enough of them."""
    points = points[:128]
    early = [p for p in points if p.step <= min(points[-1].step / 2, points[-1].step - LEAST_STEPS)]
    window = points[len(early) - 1 :] if early else []
    if len(window) <= PARTS:
        return None
    whole = _Growth(window[0], window[-1], field)
    marks = [window[(len(window) - 1) * part // PARTS] for part in range(PARTS + 1)]
    rates = [_Growth(a, b, field).each_step for a, b in itertools.pairwise(marks)]
    slowing = rates == sorted(rates, reverse=True) and rates[-1] < SLOWING * rates[0]
    steady = min(rates) >= STEADY * whole.each_step and not slowing
    return whole if steady and whole.bytes >= LEAST_BYTES and whole.seconds > 0 else None


def _steps_left(job: Measured, number: int, growing: dict[int, _Growth]) -> float | None:
    rank, growth, index = job.ranks[number], growing[number], job.node_of[number]
    if growth.field == "host_bytes":
        together = sum(g.each_step for n, g in growing.items() if job.node_of[n] == index)
        return rank.host_room_bytes / together if rank.HasField("host_room_bytes") else None
    totals = [gpu.total_bytes for gpu in job.nodes[index].gpus if gpu.index in rank.gpus[:1]]
    peaks = [one.allocated_bytes for one in rank.contexts if one.gpu in rank.gpus[:1]]
    room = max(sum(totals) - max([growth.last.gpu_bytes, *peaks]), 0)
    return room / growth.each_step if sum(totals) else None


def _is_leak(job: Measured, rank: RankMeasures, growth: _Growth, left: float | None) -> bool:
    left = math.inf if left is None else left
    if not (job.ended or growth.seconds >= PATIENCE_S or left <= growth.last.step):
        return False
    if HORIZON_S < left * growth.seconds / growth.steps < math.inf:
        return False
    if growth.field == "host_bytes" and _fills_an_array(rank, growth):
        return False
    epoch, loader = steps_per_epoch(rank), rank.feed.loader
    if not epoch or growth.last.step + left <= epoch:
        return True
    # A dataset caches in the process that reads it.
    in_dataset = growth.field == "host_bytes" and not (loader.workers or loader.in_memory)
    if growth.last.step <= epoch * (1 + 1 / PARTS):
        return job.ended and not in_dataset
    # Shuffled shards bring a rank new samples in each epoch, but ever fewer.
    shards = max(loader.shard.count, 1) if loader.shuffles and in_dataset else 1
    fresh = (1 - 1 / shards) ** ((growth.last.step - 1) // epoch)
    first_epoch = [point for point in rank.growth if point.step <= epoch] or rank.growth
    at_first = _Growth(first_epoch[0], first_epoch[-1], growth.field).each_step
    latest = _Growth(rank.growth[len(rank.growth) * 3 // 4], growth.last, growth.field).each_step
    return fresh <= FRESH and latest >= (1 + fresh) / 2 * at_first


def _fills_an_array(rank: RankMeasures, growth: _Growth) -> bool:
    """An array's pages become resident as they are first written, as in most replay buffers."""
    first, last = growth.first.host_allocated_bytes, growth.last.host_allocated_bytes
    fits = last - growth.last.host_bytes <= rank.host_room_bytes
    return bool(first) and last - first < NEWLY_ALLOCATED * growth.bytes and fits


def _finding(job: Measured, leaking: dict[int, _Growth], left: dict[int, float | None]) -> Finding:
    worst = max(leaking, key=lambda number: leaking[number].each_step)
    growth, steps = leaking[worst], left[worst]
    summary = (
        f"the memory of {text.numbered('rank', leaking)} {_FIELDS[growth.field]} grows by "
        f"{size(growth.each_step)} with each step"
    )
    if steps is not None:
        after = text.duration(steps * growth.seconds / growth.steps)
        summary += f", and would run out near step {growth.last.step + steps:,.0f}, {after} later"
    first, last = (getattr(point, growth.field) for point in (growth.first, growth.last))
    on_gpu = growth.field == "gpu_bytes"
    return finding(
        "memory-grows",
        WARNING,
        summary,
        ranks=list(leaking),
        gpus=[gpu for number in leaking for gpu in job.ranks[number].gpus[:1] if on_gpu],
        subject="GPU" if on_gpu else "host",
        evidence=[
            f"rank {worst}: {size(first)} at step {growth.first.step:,}, and {size(last)} at "
            f"step {growth.last.step:,}"
        ],
    )
