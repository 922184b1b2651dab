"""Ranks that are not the replicas that they should be."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from muster_analysis.audit.measured import Measured
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_proto.finding_pb2 import Finding, Site
from muster_proto.measures_pb2 import Checksum, RankMeasures, Replica
from muster_proto.util import text

# Of the parameters' size. GPUs of different models may round an update differently.
TOLERANCE = 1e-6
# Replicas that are averaged by hand every few steps have met again by then.
PATIENCE_STEPS = 32
LASTING_CHECKS = 2
# Buffers are checked in each of the first steps, and a running job has them all to share its own.
BUFFER_STEPS = 127
# The usual names of a quantiser's table, which is often drawn at random.
_CODEBOOK = re.compile(r"code(book)?s?($|_)|^_?embed(ding)?s?($|_)")


def diverged(job: Measured) -> Iterator[Finding]:
    models: dict[object, dict[int, Replica]] = collections.defaultdict(dict)
    for number, rank in job.ranks.items():
        for replica in rank.replicas:
            models[replica.number, tuple(replica.ranks)][number] = replica
    for copies in models.values():
        if found := _diverged(job, copies):
            yield found
            return
    # Buffers follow parameters that differ.
    yield from itertools.islice((f for c in models.values() for f in _buffers(job, c)), 1)


def _side_by_side(
    series: Mapping[int, Iterable[Checksum]],
) -> list[tuple[int, dict[int, Checksum]]]:
    moments: dict[tuple[int, int], dict[int, Checksum]] = collections.defaultdict(dict)
    for number, checks in series.items():
        for check in checks:
            moments[check.step, check.sequence][number] = check
    # A moment that some ranks have not reported yet would show agreement where there is none.
    most = max(map(len, moments.values()), default=0)
    return [(step, one) for (step, _), one in sorted(moments.items()) if len(one) == most]


def _buffers(job: Measured, copies: dict[int, Replica]) -> Iterator[Finding]:
    named: dict[str, dict[int, Iterable[Checksum]]] = collections.defaultdict(dict)
    for number, replica in copies.items():
        for buffer in replica.buffers[:8]:
            named[buffer.name][number] = buffer.checks
    for name, series in named.items():
        shared = _side_by_side(series)
        apart = [bool(_odd_ones(checks)) for _, checks in shared]
        # One reunion shows a design. One that the ranks never had in common may be each rank's own.
        own = any(apart[:1]) and not _CODEBOOK.search(name.rpartition(".")[2])
        if not any(apart) or own or apart != sorted(apart):
            continue
        first, (last, latest) = shared[apart.index(True)][0], shared[-1]
        if last - first < PATIENCE_STEPS or not (job.ended or last >= BUFFER_STEPS):
            continue
        ranks = _odd_ones(latest)
        what = f"began the same on every rank and has drifted apart, first seen after step {first}"
        if apart[0]:
            what = "changes in training, and has differed between the ranks from the start"
        yield finding(
            "buffers-diverged",
            WARNING,
            f"the buffer {name[-200:]} {what}: DDP is told not to broadcast it, and nothing else "
            "shares it",
            ranks=ranks,
            sites=_made_at(copies, ranks),
            evidence=[f"it differed in all {sum(apart)} checks up to step {last}"],
        )


def _made_at(copies: dict[int, Replica], ranks: Iterable[int]) -> list[Site]:
    places = ((number, copies[number].made_at) for number in ranks)
    return [Site(rank=n, file=place.file, line=place.line) for n, place in places if place.file]


def _diverged(job: Measured, copies: dict[int, Replica]) -> Finding | None:
    shared = _side_by_side({number: replica.checks for number, replica in copies.items()})
    apart = [bool(_odd_ones(checks)) for _, checks in shared]
    start = max((place + 1 for place, odd in enumerate(apart) if not odd), default=0)
    if len(apart) - start < LASTING_CHECKS:
        return None
    (first, checks), (last, latest) = shared[start], shared[-1]
    # Once may be a checkpoint that all ranks load. More often is averaging by hand.
    reunions = sum(before and not after for before, after in itertools.pairwise(apart))
    if reunions > 1 and all(copies[number].trained_through for number in latest):
        return None
    if (reunions or not job.ended) and last - first < PATIENCE_STEPS - 1:
        return None
    ranks = _odd_ones(latest)
    whose = "the ranks' parameters differ from each other"
    if len(ranks) < len(latest):
        whose = f"the parameters on {text.numbered('rank', ranks)} differ from the others'"
    summary = f"{whose}, first seen after step {first}"
    evidence = [f"they still agreed after step {shared[start - 1][0]}"] if start else []
    evidence.append(f"they differed in all {len(apart) - start} checks up to step {last}")
    evidence += [
        f"rank {number}: checksum {check.sum:.9g} after step {first}"
        for number, check in list(checks.items())[:4]
    ]
    remedy, rates = "", {job.ranks[number].learning_rate for number in latest}
    if not all(copies[number].trained_through for number in latest):
        summary += ": the DDP wrapper is never called, so no gradients are averaged"
        remedy = "Call the DDP model itself in training. Its .module is for evaluating and saving."
    elif len(rates) > 1 and max(rates) > 1.5 * min(rates):
        evidence.append(f"the ranks' learning rates go from {min(rates):g} to {max(rates):g}")
    return finding(
        "replicas-diverged",
        WARNING,
        summary,
        remedy=remedy,
        ranks=ranks,
        sites=_made_at(copies, ranks),
        evidence=evidence,
    )


def _odd_ones(checks: dict[int, Checksum]) -> list[int]:
    """The ranks outside the majority, all if there is none, and none if they agree."""
    middle = sorted(checks.values(), key=lambda check: check.sum)[len(checks) // 2]
    slack = TOLERANCE * middle.size
    odd = [
        number
        for number, check in checks.items()
        if abs(check.sum - middle.sum) > slack or abs(check.size - middle.size) > slack
    ]
    return odd if 2 * len(odd) < len(checks) else list(checks)


def misconfigured(job: Measured) -> Iterator[Finding]:
    yield from _local_rank_as_rank(job)
    for index in job.nodes:
        yield from _shared_gpu(job, index)


def _local_rank_as_rank(job: Measured) -> Iterator[Finding]:
    wrong: list[tuple[int, RankMeasures]] = []
    taken: set[int] = set()
    for index, node in job.nodes.items():
        joined = [rank for rank in node.ranks if rank.joining.world_size > 1]
        for rank in joined:
            call = rank.joining
            # With mp.spawn there is no RANK, and only the other node shows the mistake.
            clash = call.rank in taken and call.world_size > len(joined)
            local = call.HasField("local_rank") and call.HasField("launched_rank")
            if clash or (local and call.rank == call.local_rank != call.launched_rank):
                wrong.append((index, rank))
        taken.update(rank.joining.rank for rank in joined)
    if not wrong:
        return
    calls = [rank.joining for _, rank in wrong]
    numbers = [c.launched_rank if c.HasField("launched_rank") else c.rank for c in calls]
    yield finding(
        "rank-misconfigured",
        WARNING,
        f"the local rank is given to init_process_group{at_frame(calls[0].at)} as the rank, so "
        f"several nodes claim {text.numbered('rank', (call.rank for call in calls))}",
        ranks=sorted(set(numbers)),
        sites={
            number: Site(rank=number, file=call.at.file, line=call.at.line)
            for number, call in zip(numbers, calls, strict=True)
        }.values(),
        evidence=[
            f"{job.attempt.nodes[index].name}: a process joins as rank {rank.joining.rank} of "
            f"{rank.joining.world_size}"
            + (f", but its RANK is {number}" if number != rank.joining.rank else "")
            for (index, rank), number in zip(wrong[:8], numbers, strict=False)
        ],
    )


def _shared_gpu(job: Measured, index: int) -> Iterator[Finding]:
    ranks, given = job.on_node(index), job.attempt.nodes[index].gpus
    users: dict[int, list[int]] = collections.defaultdict(list)
    for number, rank in ranks.items():
        if len(rank.gpus) == 1:
            users[rank.gpus[0]].append(number)
    crowded = {gpu: numbers for gpu, numbers in users.items() if len(numbers) > 1}
    idle = [gpu for gpu in given if not any(gpu in rank.gpus for rank in ranks.values())]
    # With fewer GPUs than ranks, sharing is what the user asked for.
    if not crowded or not idle:
        return
    gpu, numbers = next(iter(crowded.items()))
    blamed: Sequence[int] = sorted(number for numbers in crowded.values() for number in numbers)
    yield finding(
        "rank-misconfigured",
        WARNING,
        f"{text.numbered('rank', numbers)} train on GPU {gpu}, and none on "
        f"{text.numbered('GPU', idle)}",
        remedy='Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, and move the '
        "model and the batches to that device.",
        ranks=blamed,
        gpus=sorted(crowded),
        sites=job.sites(blamed, lambda r: r.replicas[0].made_at if r.replicas else r.joining.at),
        node=job.node_name(index),
    )
