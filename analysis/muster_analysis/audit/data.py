"""Ranks that train on the same samples, and epochs that come in the same order.

Equal indices prove nothing, since each rank may have a dataset of its own. Equal content proves
little by itself, since a dataset may hold a sample many times. So what two ranks share is set
against what each of them repeats.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from muster_analysis.audit.measured import Measured, replicas_of, takes_a_share
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_proto.finding_pb2 import Finding, Frame, Site
from muster_proto.measures_pb2 import LoaderPass, RankMeasures
from muster_proto.util import text

MIN_BATCHES = 8
MIN_SHARED = 12
# Chance gives two ranks about as many samples in common as the two repeat between them.
BEYOND_CHANCE = 3
MIN_LABELLED = 24
MIN_ORDER = 8
COMPARED_LOSSES = 16
# Each of the first ranks is compared with so many that follow it, which covers a node.
COMPARED_RANKS, NEIGHBOURS = 32, 8
_OWN_PART = (
    "Give each rank its own part of the data. If the data is drawn at random, add the rank to the "
    "seed."
)


@dataclass(frozen=True)
class _Overlap:
    what: str
    evidence: str
    places: tuple[Frame, Frame]
    remedy: str = ""


def duplicated(job: Measured) -> Iterator[Finding]:
    ranks = job.training
    overlaps: dict[tuple[int, int], _Overlap] = {}
    for number, rank in itertools.islice(ranks.items(), COMPARED_RANKS):
        others = [other for other in replicas_of(rank) if other > number and other in ranks]
        for other in others[:NEIGHBOURS]:
            if overlap := _overlap(rank, ranks[other]):
                overlaps[number, other] = overlap
    if not overlaps:
        yield from _workers_repeat(job)
        return
    places = {
        number: place
        for pair, overlap in overlaps.items()
        for number, place in zip(pair, overlap.places, strict=True)
    }
    (a, b), first = next(iter(overlaps.items()))
    yield finding(
        "data-duplicated",
        WARNING,
        f"{text.numbered('rank', places)} {first.what}",
        remedy=first.remedy,
        ranks=sorted(places),
        sites=[Site(rank=n, file=p.file, line=p.line) for n, p in sorted(places.items()) if p.file],
        evidence=[f"ranks {a} and {b}: {first.evidence}"],
    )


def _overlap(a: RankMeasures, b: RankMeasures) -> _Overlap | None:
    if not takes_a_share(a):
        # Only passes that began together: over several epochs, every rank sees every sample.
        for one, other in zip(a.feed.passes[:2], b.feed.passes[:2], strict=False):
            together = one.first_step == other.first_step
            if together and (overlap := _passes_overlap(one, other, _is_augmented(a))):
                return overlap
    apart = _load_apart(a, b)
    for ours, theirs in zip(a.replicas[:4], b.replicas[:4], strict=False):
        # The inputs that can be seen may be only noise or indices, beside data that differs.
        comparable = ours.number == theirs.number and (ours.inputs_whole or not apart)
        if comparable and (count := _same_batches(ours.inputs, theirs.inputs)):
            what = "give their models the same inputs, so the extra ranks add nothing"
            remedy = _OWN_PART
            if apart:
                what = "give a model the same inputs, although their loaders' batches differ"
                remedy = "Add the rank to the seed that draws them, once the model has been made."
            places = ours.input_at, theirs.input_at
            return _Overlap(what, f"the first {count} inputs were equal", places, remedy)
    return None if a.replicas or a.feed.passes else _same_losses(a, b)


def _same_losses(a: RankMeasures, b: RankMeasures) -> _Overlap | None:
    """With neither DDP nor a loader, no hook sees the inputs. Only equal ones give equal losses,
    unless a collective besides the gradients' can have shared the loss."""
    if len(a.sources) != 1 or len(b.sources) != 1:
        return None
    ours, theirs = ([(p.step, p.loss) for p in one.loss.points[:COMPARED_LOSSES]] for one in (a, b))
    if ours != theirs or len({loss for _, loss in ours}) < COMPARED_LOSSES:
        return None
    places = tuple(Frame(file=one.sources[0].file, line=one.sources[0].line) for one in (a, b))
    return _Overlap(
        "work out the same losses, so they train on the same inputs",
        f"the first {COMPARED_LOSSES} losses were equal in every bit",
        (places[0], places[1]),
        _OWN_PART,
    )


def _load_apart(a: RankMeasures, b: RankMeasures) -> bool:
    return any(
        one.shard.number != other.shard.number or one.batches[:1] != other.batches[:1]
        for one, other in zip(a.feed.passes[:1], b.feed.passes[:1], strict=False)
    )


def _passes_overlap(a: LoaderPass, b: LoaderPass, augmented: bool) -> _Overlap | None:
    places, remedy = (a.made_at, b.made_at), _remedy(a, b)
    if count := _same_batches(a.batches, b.batches):
        what = "train on the same batches, so the extra ranks add nothing"
        return _Overlap(what, f"the first {count} batches were equal", places, remedy)
    what = "train on overlapping data within one epoch"
    shared, compared = _shared_samples(a, b)
    if shared:
        evidence = f"{shared} of {compared} samples that were compared went to both"
        return _Overlap(what, evidence, places, remedy)
    if a.shard.count > 1 and (a.shard.count, a.shard.total) == (b.shard.count, b.shard.total):
        if a.shard.seed != b.shard.seed:
            evidence = f"their DistributedSamplers shuffle by {a.shard.seed} and {b.shard.seed}"
            return _Overlap(what, f"{evidence} (the seed plus the epoch)", places, remedy)
        if a.shard.number != b.shard.number:
            return None
    if augmented and (count := _same_labels(a, b)):
        evidence = (
            f"both drew the same {count} indices and got the same labels, before augmentation"
        )
        return _Overlap(what, evidence, places, remedy)
    return None


def _remedy(a: LoaderPass, b: LoaderPass) -> str:
    if a.iterable:
        return "Make the IterableDataset yield only this rank's share of the samples."
    if not a.HasField("shard"):
        return (
            "Give the DataLoader sampler=DistributedSampler(dataset) in place of shuffle, or make "
            "the ranks' own shards disjoint."
        )
    if a.shard.number == b.shard.number:
        return "Leave out DistributedSampler's rank and num_replicas, which it finds by itself."
    return "Give DistributedSampler the same seed and epoch on every rank. It deals the shards out."


def _same_batches(a: Sequence[int], b: Sequence[int]) -> int:
    """How many, if they are the same one by one. A constant batch is a benchmark's."""
    count = min(len(a), len(b))
    varied = len(set(a[:count])) >= MIN_BATCHES
    return count if varied and a[:count] == b[:count] else 0


def _shared_samples(a: LoaderPass, b: LoaderPass) -> tuple[int, int]:
    """How many of how many samples both had, or zeros if chance can explain them."""
    if not (a.contents and b.contents):
        return 0, 0
    # Each keeps its lowest fingerprints, so only those below both cuts can be compared.
    cuts = [max(one.contents) for one in (a, b) if one.distinct > len(one.contents)]
    cut = min(cuts, default=1 << 32)
    own, other = ({content for content in one.contents if content <= cut} for one in (a, b))
    repeats = sum(
        (one.samples - one.distinct) * len(kept) / max(one.distinct, 1)
        for one, kept in ((a, own), (b, other))
    )
    # One rank may have reported later, and the longer list makes more matches by chance.
    lead = max(a.samples, b.samples) / max(min(a.samples, b.samples), 1)
    shared = len(own & other)
    enough = shared >= MIN_SHARED + BEYOND_CHANCE * repeats * min(lead, 2)
    return (shared, min(len(own), len(other))) if enough else (0, 0)


def _is_augmented(rank: RankMeasures) -> bool:
    """Whether an index gives the same label in two epochs, but other content."""
    if len(rank.feed.passes) < 2:
        return False
    first, second = ({one.index: one for one in p.labelled} for p in rank.feed.passes[:2])
    again = [(first[index], second[index]) for index in first.keys() & second.keys()]
    changed = all(x.label == y.label and x.content != y.content for x, y in again)
    return len(again) >= MIN_ORDER and changed


def _same_labels(a: LoaderPass, b: LoaderPass) -> int:
    own, other = ({one.index: one.label for one in p.labelled} for p in (a, b))
    labels = [own[index] for index in sorted(own.keys() & other.keys())]
    same = all(other.get(index, label) == label for index, label in own.items())
    # Labels that are sorted, or go round in a cycle, would match in two datasets that differ.
    changes = sum(x != y for x, y in itertools.pairwise(labels))
    cyclic = any(labels[lag:] == labels[:-lag] for lag in range(1, len(labels) // 2))
    telling = len(labels) >= MIN_LABELLED and changes >= len(labels) // 4 and not cyclic
    return len(labels) if same and telling else 0


def _workers_repeat(job: Measured) -> Iterator[Finding]:
    passes = {n: rank.feed.passes[0] for n, rank in job.training.items() if rank.feed.passes}
    repeating = {number: one for number, one in passes.items() if _comes_in_runs(one)}
    if repeating:
        first = next(iter(repeating.values()))
        yield finding(
            "data-duplicated",
            WARNING,
            f"each of the {first.workers} workers of the DataLoader{at_frame(first.made_at)} "
            f"yields the same samples, so every batch is trained on {first.workers} times",
            remedy="Make the IterableDataset's __iter__ yield only one worker's share, by "
            "torch.utils.data.get_worker_info().",
            ranks=list(repeating),
            sites=job.sites(repeating, lambda rank: rank.feed.passes[0].made_at),
        )


def _comes_in_runs(one: LoaderPass) -> bool:
    runs = [len(list(run)) for _, run in itertools.groupby(one.batches)][:-1]
    return one.iterable and one.workers > 1 and len(runs) >= 3 and set(runs) == {one.workers}


def order_repeats(job: Measured) -> Iterator[Finding]:
    repeats = {
        n: found for n, rank in job.training.items() if (found := _repeated_passes(rank, job.ended))
    }
    if not repeats:
        yield from _replayed(job)
        return
    first, again = next(iter(repeats.values()))
    remedy = ""
    if again.first_step == first.first_step + 1 and not first.exhausted:
        remedy = (
            "The loader is begun anew in each step, as by next(iter(loader)), so only its first "
            "samples are trained on. Keep one iterator until it runs out."
        )
    elif first.iterable:
        remedy = (
            "Call the dataset's set_epoch(epoch) before each epoch, and seed its shuffle by it."
        )
    elif first.sampler.endswith("RandomSampler"):
        remedy = "Seed the sampler's generator once, not before each epoch."
    yield finding(
        "epoch-order-repeats",
        WARNING,
        f"the loop{at_frame(again.read_at)} gets its samples in the same order in each epoch, "
        f"although {'its dataset' if first.iterable else first.sampler[:60]} is meant to "
        "shuffle them",
        remedy=remedy,
        ranks=list(repeats),
        sites=[
            Site(rank=number, file=later.read_at.file, line=later.read_at.line)
            for number, (_, later) in repeats.items()
            if later.read_at.file
        ],
        evidence=[
            f"the epochs that began at steps {first.first_step} and {again.first_step} started "
            "with the same samples"
        ],
    )


def _replayed(job: Measured) -> Iterator[Finding]:
    loaders = {n: rank.feed.loader for n, rank in job.training.items()}
    if cycled := [n for n, loader in loaders.items() if loader.replayed and loader.shuffles]:
        yield finding(
            "epoch-order-repeats",
            WARNING,
            f"the call of itertools.cycle{at_frame(loaders[cycled[0]].read_at)} keeps the first "
            "epoch's batches and gives them again, so they are never shuffled or augmented anew",
            remedy="Loop over the loader again for each epoch, as a generator with `while True: "
            "yield from loader` does, and call a DistributedSampler's set_epoch before each.",
            ranks=cycled,
            sites=job.sites(cycled, lambda rank: rank.feed.loader.read_at),
        )


def _repeated_passes(rank: RankMeasures, ended: bool) -> tuple[LoaderPass, LoaderPass] | None:
    shuffled = [one for one in rank.feed.passes[:8] if one.shuffles]
    for first in shuffled:
        # Two loaders that are read side by side may share a seed.
        later = [one for one in shuffled if one.first_step > first.first_step]
        alike = [one for one in later if _same_order(first, one)]
        # A few steps of warming up, or of looking for a learning rate, are no epoch.
        if alike and (first.exhausted or len(alike) > 1 or (ended and alike == later)):
            return first, alike[0]
    return None


def _same_order(a: LoaderPass, b: LoaderPass) -> bool:
    content = _begin_alike(a.batches, b.batches, 2)
    if a.iterable:
        return content and len(set(a.batches)) > 1
    # A single batch may hold too few indices to tell by.
    dealt_alike = a.HasField("shard") and (a.shard, a.dataset) == (b.shard, b.dataset)
    if dealt_alike and len(a.batches) == 1 and a.batches == b.batches:
        return True
    return (content or a.dataset == b.dataset) and _begin_alike(a.order, b.order, MIN_ORDER)


def _begin_alike(a: Sequence[int], b: Sequence[int], least: int) -> bool:
    count = min(len(a), len(b))
    return count >= least and a[:count] == b[:count]
