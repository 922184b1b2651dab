"""The report's account of the training."""

import collections
from collections.abc import Sequence

from muster_analysis.audit import wall_clock
from muster_analysis.audit.gradients import first_bad_losses
from muster_analysis.audit.measured import (
    MOST,
    Measured,
    discarding,
    has_loader,
    mean,
    replicas_of,
    steps_per_epoch,
    takes_a_share,
    whole,
)
from muster_proto.audit_pb2 import (
    CollectiveSource,
    EarlierTraining,
    GpuUse,
    LossCurve,
    RankTraining,
    StepTime,
    Training,
)
from muster_proto.measures_pb2 import RankMeasures

MAX_SOURCES = 16
MAX_LOSS_POINTS = 256
MAX_CURVE_POINTS = 128
# Of host memory, for all ranks together.
MAX_MEMORY_POINTS = 2048
# The mean batch is estimated from a sample of the steps, so it counts only beyond this difference.
BATCH_NOISE = 0.1


def training_of(job: Measured) -> Training:
    ranks = list(job.training.values())
    if not ranks:
        return Training()
    first = ranks[0]
    training = Training(
        world_size=max(len(ranks), *(rank.joining.world_size for rank in ranks)),
        steps=max(rank.steps for rank in ranks),
        accumulation=round(first.backwards_per_step * _kept_share(first)) or None,
        steps_per_epoch=steps_per_epoch(first),
        learning_rate=first.learning_rate if first.HasField("learning_rate") else None,
        optimizer=first.optimizer[:100] or None,
        parallelism=_parallelism(first),
        ranks=[_rank(job, rank) for rank in ranks],
        gpus=_gpus(job),
        wall_clock=wall_clock.account(job),
        earlier=map(_earlier, job.earlier),
    )
    if batch := _global_batch(ranks, training.world_size):
        training.global_batch = batch
    if timed := [rank.step for rank in training.ranks if rank.HasField("step")]:
        training.step.total_s = mean(step.total_s for step in timed)
        for part in ("data_s", "compute_s", "peers_s"):
            if all(step.HasField(part) for step in timed):
                setattr(training.step, part, mean(getattr(step, part) for step in timed))
        if batch:
            samples = batch * _mean_to_usual(first)
            training.steady_samples_per_s = samples / training.step.total_s
            rate = wall_clock.steps_per_s(wall_clock.timekeeper(job) or first)
            training.samples_per_s = samples * (rate or 1 / training.step.total_s)
    training.collectives.extend(_collectives(ranks))
    if loss := _loss(ranks, batch):
        training.loss.CopyFrom(loss)
    for spell in first_bad_losses(job).values():
        training.loss.not_finite_from = spell.step
    return training


def _earlier(job: Measured) -> EarlierTraining:
    ranks = job.ranks.values()
    return EarlierTraining(
        steps=max(rank.steps for rank in ranks),
        step_s=mean(rank.mean.total_s for rank in ranks) or None,
        learning_rate=max(rank.learning_rate for rank in ranks) or None,
    )


def _kept_share(rank: RankMeasures) -> float:
    """Of a step's batches, those whose gradients reach the optimizer."""
    return 1 - rank.discards.lost / rank.discards.backwards if discarding(rank) else 1.0


def _counts_loaded(rank: RankMeasures) -> bool:
    """Whether a step's samples are those of its loader, and not the model's inputs."""
    feed = rank.feed
    # A script may read its loader once, and train on what it kept.
    reading = feed.batches_per_step >= 0.5 or not feed.given_per_step
    return has_loader(feed) and reading and not takes_a_share(rank)


def _samples_per_step(rank: RankMeasures) -> float:
    feed = rank.feed
    return (feed.loaded_per_step if _counts_loaded(rank) else feed.given_per_step) * _kept_share(
        rank
    )


def _mean_to_usual(rank: RankMeasures) -> float:
    """Not 1 where the batch changes in the course of a training, which the rates must follow."""
    feed = rank.feed
    overall, usual = (
        (feed.mean_loaded_per_step, feed.loaded_per_step)
        if _counts_loaded(rank)
        else (feed.mean_given_per_step, feed.given_per_step)
    )
    ratio = overall / usual if 0 < overall < MOST and usual > 1e-9 else 1.0
    return ratio if abs(ratio - 1) > BATCH_NOISE else 1.0


def _global_batch(ranks: Sequence[RankMeasures], world_size: int) -> int | None:
    if len(ranks) < world_size:
        return None
    # Ranks that split the model, and not the data, see the same samples.
    group = replicas_of(ranks[0])
    if world_size > 1 and not group:
        return None
    counts = [_samples_per_step(rank) for rank in ranks if not group or rank.rank in group]
    loading = [has_loader(rank.feed) for rank in ranks]
    if loading[0] and not any(loading[1:]):
        # Rank 0 loads for all, as Accelerate has it do.
        counts = [ranks[0].feed.loaded_per_step * _kept_share(ranks[0])]
    return whole(sum(counts)) if all(counts) else None


def _parallelism(rank: RankMeasures) -> str | None:
    if any(source.name == "FSDP" for source in rank.sources):
        return "FSDP"
    return "DDP" if rank.replicas else "DataParallel" if rank.HasField("data_parallel") else None


def _step(rank: RankMeasures, alone: bool) -> StepTime | None:
    mean = rank.mean
    if not 1e-9 < mean.total_s < MOST:
        return None
    step = StepTime(total_s=mean.total_s)
    failed = {failure.part for failure in rank.failures}
    if has_loader(rank.feed) and not rank.loads_in_thread and "loaders" not in failed:
        step.data_s = mean.data_s
    if alone or (sees_peers(rank) and not failed & {"backward", "collectives"}):
        step.peers_s = mean.peers_s
        step.compute_s = max(step.total_s - step.data_s - step.peers_s, 0)
    return step


def sees_peers(rank: RankMeasures) -> bool:
    """On a GPU, FSDP communicates in streams of its own, where no wait shows."""
    hidden = rank.on_gpu and any(source.name == "FSDP" for source in rank.sources)
    return bool(rank.replicas or rank.sources) and not hidden


def _rank(job: Measured, rank: RankMeasures) -> RankTraining:
    feed = rank.feed
    shapes = feed.loaded if feed.HasField("loaded") and not takes_a_share(rank) else feed.given
    every = len(rank.host_memory) * len(job.ranks) // MAX_MEMORY_POINTS + 1
    one = RankTraining(
        rank=rank.rank,
        node=job.attempt.nodes[job.node_of[rank.rank]].name,
        gpu=rank.gpus[0] if rank.gpus else None,
        steps=rank.steps,
        step=_step(rank, alone=len(job.ranks) == 1),
        batch_shape=shapes.usual[:300] or None,
        largest_batch_shape=shapes.largest[:300] or None,
        loader_workers=feed.loader.workers if has_loader(feed) else None,
        cpu_cores=rank.cpu_cores if rank.HasField("cpu_cores") else None,
        host_memory_bytes=rank.host_memory_bytes or None,
        host_memory=rank.host_memory[::-every][::-1][:MAX_CURVE_POINTS],
    )
    if one.HasField("step") and (samples := _samples_per_step(rank) * _mean_to_usual(rank)):
        one.samples_per_s = samples * (wall_clock.steps_per_s(rank) or 1 / one.step.total_s)
    for context in rank.contexts:
        if context.gpu in rank.gpus[:1]:
            one.gpu_allocated_bytes = context.allocated_bytes
            one.gpu_reserved_bytes = context.reserved_bytes
    return one


def _gpus(job: Measured) -> list[GpuUse]:
    gpus = []
    for index, node in job.nodes.items():
        ranks = job.on_node(index).values()
        began = max((rank.began_s for rank in ranks), default=0)
        ended = max((rank.ended_s for rank in ranks), default=0)
        for seen in node.gpus:
            gpu = GpuUse(node=job.attempt.nodes[index].name)
            gpu.MergeFrom(seen)
            if busy := [p.value for p in gpu.utilisation if began <= p.at_s <= ended]:
                gpu.utilisation_percent = mean(busy)
            gpus.append(gpu)
    return gpus


def _collectives(ranks: Sequence[RankMeasures]) -> list[CollectiveSource]:
    by_place = collections.defaultdict(list)
    for rank in ranks:
        for source in rank.sources:
            by_place[source.name[:60], source.file[-400:], source.line].append(source)
    sources = []
    for (name, file, line), seen in by_place.items():
        source = CollectiveSource(name=name, file=file, line=line, inherent=seen[0].inherent)
        source.calls_per_step = max(one.calls_per_step for one in seen)
        # The last rank to arrive waits for nobody, so the least time is the collective's own.
        if len(seen) == len(ranks) and all(one.HasField("time_s") for one in seen):
            source.time_s = min(one.time_s for one in seen)
        sources.append(source)
    return sorted(sources, key=lambda s: (-s.time_s, -s.calls_per_step))[:MAX_SOURCES]


def _loss(ranks: Sequence[RankMeasures], batch: int | None) -> LossCurve | None:
    curves = [rank.loss for rank in ranks if rank.loss.points]
    if not curves:
        return None
    worst = min(curves, key=lambda curve: curve.scaling_known)
    loss = LossCurve(scaling_known=worst.scaling_known, scaling=worst.scaling[:300])
    by_step = collections.defaultdict(list)
    for curve in curves:
        for point in curve.points[:MAX_LOSS_POINTS]:
            by_step[point.step].append(point)
    steps = sorted(step for step in by_step if 0 < step < MOST)
    for step in steps[:: (len(steps) - 1) // MAX_LOSS_POINTS + 1] if steps else ():
        points = by_step[step]
        finite = all(point.HasField("loss") for point in points)
        loss.points.add(
            step=step,
            samples=min(step * batch, 1 << 62) if batch else None,
            loss=mean(point.loss for point in points) if finite else None,
        )
    return loss
