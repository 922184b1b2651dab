"""Why steps are slow.

A busy machine makes any step slow now and then. So a cause must hold through a window of blocks,
and must cost milliseconds as well as a share of the step.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from muster_analysis.audit.measured import Measured, has_loader, mean
from muster_analysis.audit.summary import sees_peers
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_proto.audit_pb2 import Training
from muster_proto.finding_pb2 import Finding, Frame, Site
from muster_proto.measures_pb2 import Block, RankMeasures, Stretch
from muster_proto.util import text
from muster_proto.util.quantities import seconds

T = TypeVar("T")

BLOCK_STEPS = 5
# In blocks. A job that has ended is judged on fewer, if it has no more.
WINDOW, SHORTEST_WINDOW = 10, 8
LEAST_LOSS_S = 0.005
INPUT_SHARE = 0.3
# Where workers start anew in each epoch, a short job on a busy machine soon loses a third to that.
RESTART_SHARE = 0.6
# Late in a run few steps are timed. A stretch is then judged by the host's clock, and they confirm.
STRETCH_STEPS, STRETCH_LOSS_S, STRETCH_TIMED = 100, 2.0, 3
# A wait that begins within these has been there all along.
EARLY_STEPS = 32
# A rank's own time over the usual one. Cores vary more than GPUs do.
LATE_ON_CPU, LATE_ON_GPU = 1.35, 1.15
# Where most ranks wait for data, one that waits a little longer has no fault of its own.
LATE_AMONG_STARVED = 2.0
COLLECTIVES_SHARE = 0.05
# One small collective in a step, such as for logging, is large only beside a toy model's step.
LEAST_COLLECTIVES_S = 0.002
# Where cores are short, a call on the CPU takes a turn of the scheduler, however small it is.
TURN_S, MANY_CALLS = 0.005, 16
OVERSUBSCRIBED = 2


def findings(job: Measured, training: Training) -> Iterator[Finding]:
    yield from _data_parallel(job)
    for index in job.nodes:
        yield from _oversubscribed(job, index)
    starved = {n: w for n, rank in job.training.items() if (w := _starved_window(job, rank))}
    most_starve = 2 * len(starved) > len(job.training)
    late = _stragglers(job, most_starve)
    if starved and (most_starve or not late):
        yield _input_bound(job, starved)
    if late:
        yield _straggler(job, late)
    yield from _extra_collectives(job, training)


def _windows(job: Measured, blocks: Sequence[T]) -> Iterator[Sequence[T]]:
    """The latest first."""
    if job.ended and SHORTEST_WINDOW <= len(blocks) < WINDOW:
        yield blocks
    for end in range(len(blocks), WINDOW - 1, -1):
        yield blocks[end - WINDOW : end]


def _blocks(rank: RankMeasures) -> list[Block]:
    return [block for block in rank.blocks[-4 * WINDOW :] if block.total_s > 1e-9]


def _cores(ranks: Iterable[RankMeasures]) -> int:
    listed = list(ranks)
    allowed = len({core for rank in listed for core in rank.cores})
    return min([allowed, *(rank.core_quota for rank in listed if rank.core_quota > 0)])


def _workers_that_fit(job: Measured, index: int) -> int:
    ranks = job.on_node(index)
    return max(_cores(ranks.values()) // len(ranks) - 1, 1)


def _data_parallel(job: Measured) -> Iterator[Finding]:
    # With one GPU it only calls the model.
    using = [
        number
        for number, rank in job.ranks.items()
        if rank.HasField("data_parallel") and rank.data_parallel.gpus != 1
    ]
    if using:
        use = job.ranks[using[0]].data_parallel
        gpus = f"{use.gpus} GPUs" if use.gpus else "every GPU that it finds"
        yield finding(
            "data-parallel",
            WARNING,
            f"nn.DataParallel{at_frame(use.at)} drives {gpus} from one process",
            ranks=using,
            sites=job.sites(using, lambda rank: rank.data_parallel.at),
        )


def _oversubscribed(job: Measured, index: int) -> Iterator[Finding]:
    ranks = job.on_node(index)
    if not (cores := _cores(ranks.values())):
        return
    workers = sum(rank.feed.loader.workers for rank in ranks.values())
    threads = sum(rank.threads for rank in ranks.values() if not rank.on_gpu)
    who, room = text.counted(len(ranks), "rank"), text.counted(cores, "core")
    fit, sites = _workers_that_fit(job, index), []
    if workers > OVERSUBSCRIBED * cores and workers > fit * len(ranks):
        summary = f"{who} and {workers} loader workers share {room}"
        remedy = f"Set num_workers={fit}. Every rank starts that many workers of its own."
        sites = job.sites(ranks, lambda rank: rank.feed.loader.made_at)
    elif threads > OVERSUBSCRIBED * cores and threads > len(ranks):
        summary = f"{who} compute in {threads} threads on {room}"
        each = max(cores // len(ranks), 1)
        remedy = f"Set OMP_NUM_THREADS={each}, or call torch.set_num_threads({each})."
    else:
        return
    yield finding(
        "cpu-oversubscribed",
        WARNING,
        summary,
        remedy=remedy,
        ranks=list(ranks),
        sites=sites,
        node=job.node_name(index),
    )


def _is_starved(blocks: Sequence[Block]) -> bool:
    total, data = mean(b.total_s for b in blocks), mean(b.data_s for b in blocks)
    steady = data - mean(b.restart_s for b in blocks)
    large = steady >= INPUT_SHARE * total or data >= RESTART_SHARE * total
    return large and mean(b.own_data_s for b in blocks) >= LEAST_LOSS_S


def _starved_window(job: Measured, rank: RankMeasures) -> Sequence[Block] | None:
    if not has_loader(rank.feed):
        return None
    # Workers deliver in bursts, so halves are judged and not single blocks.
    for window in _windows(job, _blocks(rank)):
        if _is_starved(window[: len(window) // 2]) and _is_starved(window[len(window) // 2 :]):
            return window
    for spell in _hungry_spells(rank):
        steps, timed = sum(s.steps for s in spell), sum(s.timed_steps for s in spell)
        lost_s = sum(stretch.data_s for stretch in spell)
        if steps < STRETCH_STEPS or lost_s < STRETCH_LOSS_S or timed < STRETCH_TIMED:
            continue
        block = Block(first_step=spell[-1].first_step)
        for part in ("total_s", "data_s", "restart_s", "own_data_s"):
            setattr(block, part, sum(getattr(stretch.timed, part) for stretch in spell) / timed)
        if block.total_s > 1e-9 and _is_starved([block]):
            if not rank.on_gpu:  # the host's clock has seen every step
                block.total_s, block.data_s = sum(s.total_s for s in spell) / steps, lost_s / steps
            return [block]
    return None


def _hungry_spells(rank: RankMeasures) -> list[list[Stretch]]:
    """Runs of stretches in which the host waited for data, the latest first."""
    runs = itertools.groupby(
        rank.stretches[:64], lambda s: s.steps > 0 and s.data_s >= INPUT_SHARE * s.total_s > 0
    )
    return [list(run) for hungry, run in runs if hungry][::-1]


def _onset(rank: RankMeasures, window: Sequence[Block]) -> str:
    """When the wait began and ended, unless it was there all along."""
    for spell in _hungry_spells(rank):
        first, end = spell[0].first_step, spell[-1].first_step + spell[-1].steps
        if first <= window[-1].first_step and end > window[0].first_step:
            since = f", from about step {first:,}" * (first > EARLY_STEPS)
            return since + f", until about step {end:,}" * (end <= rank.stretches[-1].first_step)
    return ""


def _input_bound(job: Measured, starved: dict[int, Sequence[Block]]) -> Finding:
    blocks = [block for window in starved.values() for block in window]
    total, data = mean(b.total_s for b in blocks), mean(b.data_s for b in blocks)
    first = job.ranks[next(iter(starved))]
    loader, index = first.feed.loader, job.node_of[first.rank]
    fit, neighbours = _workers_that_fit(job, index), job.on_node(index).values()
    if mean(b.restart_s for b in blocks) > data / 2 and not loader.persistent:
        remedy = (
            "Most of it is workers starting. Keep one DataLoader, with persistent_workers=True."
        )
    elif loader.workers < fit:
        needed = math.ceil(max(loader.workers, 1) * total / max(total - data, total / 100))
        remedy = (
            f"Set num_workers={min(needed, fit)}. If the wait remains, do less work for each "
            "sample, or move the data to faster storage."
        )
    else:
        remedy = (
            "The cores allow no more workers. Do less work for each sample, by decoding or "
            "resizing ahead of time, or move the data to faster storage."
        )
    who = text.numbered("rank", starved)
    who = f"the GPU{'s' * (len(starved) > 1)} of {who}" if first.on_gpu else who
    return finding(
        "input-bound",
        WARNING,
        f"{who} {'waits' if len(starved) == 1 else 'wait'} for data for {seconds(data)} of "
        f"each {seconds(total)} step ({data / total:.0%}){_onset(first, starved[first.rank])}",
        remedy=remedy,
        ranks=list(starved),
        sites=job.sites(starved, lambda rank: rank.feed.loader.made_at),
        evidence=[
            f"num_workers={loader.workers}, with {text.counted(len(neighbours), 'rank')} on "
            f"{text.counted(_cores(neighbours), 'core')}"
        ],
    )


def _own_s(block: Block) -> float:
    return block.own_data_s + block.own_compute_s


def _stragglers(job: Measured, most_starve: bool) -> dict[int, list[tuple[Block, Block]]]:
    """For each, its blocks in a window, beside those of a rank that takes the usual time."""
    ranks = {number: rank for number, rank in job.training.items() if sees_peers(rank)}
    moments: dict[int, dict[int, Block]] = collections.defaultdict(dict)
    for number, rank in ranks.items():
        for block in _blocks(rank):
            moments[block.first_step][number] = block
    shared = [blocks for _, blocks in sorted(moments.items()) if len(blocks) == len(ranks) > 1]
    usual = [sorted(blocks.values(), key=_own_s)[(len(blocks) - 1) // 2] for blocks in shared]
    late = {}
    for number, rank in ranks.items():
        pairs = [(blocks[number], other) for blocks, other in zip(shared, usual, strict=True)]
        ratio = LATE_ON_GPU if rank.on_gpu else LATE_ON_CPU
        ratio = LATE_AMONG_STARVED if most_starve else ratio
        for window in _windows(job, pairs):
            if sum(not _is_late(*pair, ratio, rank.threads) for pair in window) <= 1:
                late[number] = list(window)
                break
    return late


def _is_late(block: Block, usual: Block, ratio: float, threads: int) -> bool:
    # The training thread spins while its helpers have no core, which they lack as often as it does.
    own = _own_s(block) - (block.starved_s if threads > 1 else 0)
    excess = own - _own_s(usual)
    # The others must really wait for it.
    waited = usual.peers_s - block.peers_s >= excess / 2
    return own >= ratio * _own_s(usual) and excess >= LEAST_LOSS_S and waited


def _straggler(job: Measured, late: dict[int, list[tuple[Block, Block]]]) -> Finding:
    worst = max(late, key=lambda number: mean(_own_s(block) for block, _ in late[number]))
    rank, (own, usual) = job.ranks[worst], zip(*late[worst], strict=True)
    data, compute = (
        [mean(getattr(block, part) for block in blocks) for blocks in (own, usual)]
        for part in ("own_data_s", "own_compute_s")
    )
    index = job.node_of[worst]
    throttled = [t for t in job.nodes[index].throttled if t.gpu in rank.gpus]
    sites = []
    if data[0] - data[1] > compute[0] - compute[1]:
        cause, remedy = (
            "its data comes late",
            "Check that rank's storage, its loader and its shard.",
        )
        sites = job.sites(late, lambda one: one.feed.loader.made_at)
    elif throttled:
        cause = f"GPU {throttled[0].gpu} is throttled by {' and '.join(throttled[0].reasons)}"
        remedy = "Check that GPU's fans, airflow and power supply, or leave it out."
    else:
        cause = "its compute is slower"
        remedy = (
            "Look for work that only this rank does, such as logging, for larger batches on it, "
            "and for a slower or shared GPU."
        )
    evidence = [
        f"data wait: {seconds(data[0])}, against {seconds(data[1])}",
        f"compute: {seconds(compute[0])}, against {seconds(compute[1])}",
        f"the others wait {seconds(mean(block.peers_s for block in usual))} in each step",
    ]
    evidence.append(
        f"over {text.counted(len(own) * BLOCK_STEPS, 'timed step')} from step {own[0].first_step:,}"
        + ("" if rank.on_gpu else ", less the time in which a rank had no core")
    )
    if others := [number for number in late if number != worst]:
        evidence.append(f"also late: {text.numbered('rank', others)}")
    return finding(
        "straggler",
        WARNING,
        f"rank {worst} needs {seconds(data[0] + compute[0])} for each step where the others "
        f"need {seconds(data[1] + compute[1])}: {cause}",
        remedy=remedy,
        ranks=list(late),
        gpus=rank.gpus[:8],
        sites=sites,
        evidence=evidence,
        node=job.node_name(index),
    )


def _extra_collectives(job: Measured, training: Training) -> Iterator[Finding]:
    ranks, step_s = job.training, training.step.total_s
    timed = min((len(rank.blocks) for rank in ranks.values()), default=0)
    if len(ranks) < 2 or not step_s or timed < (SHORTEST_WINDOW if job.ended else WINDOW):
        return
    # With no wrapper, the script's own collectives are how it trains in parallel.
    wrapped = training.parallelism in ("DDP", "FSDP")
    extra = [
        source
        for source in training.collectives
        if not source.inherent and source.time_s > 0 and (wrapped or source.name == "SyncBatchNorm")
    ]
    cost_s, calls = sum(s.time_s for s in extra), sum(s.calls_per_step for s in extra)
    starved_s = max(mean(block.starved_s for block in rank.blocks) for rank in ranks.values())
    least_s = max(LEAST_COLLECTIVES_S, min(TURN_S * calls, 4 * starved_s))
    if cost_s < COLLECTIVES_SHARE * step_s or (cost_s < least_s and calls < MANY_CALLS):
        return
    top, remedy = extra[0], ""
    if top.name == "SyncBatchNorm":
        remedy = (
            "SyncBatchNorm communicates in every layer, forward and backward. Use BatchNorm if "
            "each GPU's batch is large enough, or GroupNorm."
        )
    yield finding(
        "extra-collectives",
        WARNING,
        f"collectives other than the gradients' take {seconds(cost_s)} of each "
        f"{seconds(step_s)} step ({min(cost_s / step_s, 1):.0%}), most of it in {top.name}"
        f"{at_frame(Frame(file=top.file, line=top.line))}",
        remedy=remedy,
        ranks=list(ranks),
        sites=[Site(rank=number, file=top.file, line=top.line) for number in ranks if top.file],
        evidence=[
            f"{s.name}{at_frame(Frame(file=s.file, line=s.line))}: "
            f"{s.calls_per_step:.3g} in each step, {seconds(s.time_s)}"
            for s in extra[:5]
        ],
    )
