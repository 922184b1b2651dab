"""The measures of all of an attempt's nodes, by rank."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from muster_proto.finding_pb2 import Frame, Site
from muster_proto.job_pb2 import Attempt
from muster_proto.measures_pb2 import Feed, NodeMeasures, RankMeasures

MAX_TRAININGS = 32
# Of the steps that were looked at. Less is a script that drops a bad batch now and then.
DISCARDING_STEPS, DISCARDING_SHARE = 8, 0.75
# No true count is larger, and sums of such counts still fit their fields.
MOST = 1 << 40


@dataclass(frozen=True)
class Measured:
    attempt: Attempt
    # By their place in the attempt.
    nodes: dict[int, NodeMeasures]
    # In order. Of two processes with one number, the one that trained more.
    ranks: dict[int, RankMeasures]
    node_of: dict[int, int]
    # The trainings that the same processes finished before this one.
    earlier: tuple["Measured", ...] = ()
    superseded: bool = False

    @property
    def ended(self) -> bool:
        return self.superseded or self.attempt.HasField("ended_at")

    @property
    def training(self) -> dict[int, RankMeasures]:
        return {number: rank for number, rank in self.ranks.items() if rank.steps > 0}

    def on_node(self, index: int) -> dict[int, RankMeasures]:
        return {n: rank for n, rank in self.training.items() if self.node_of[n] == index}

    def node_name(self, index: int) -> str | None:
        """For a finding, which names its node only if there are several."""
        return self.attempt.nodes[index].name if len(self.attempt.nodes) > 1 else None

    def sites(self, ranks: Iterable[int], place: Callable[[RankMeasures], Frame]) -> list[Site]:
        places = ((number, place(self.ranks[number])) for number in sorted(set(ranks)))
        return [Site(rank=n, file=at.file, line=at.line) for n, at in places if at.file]


def join(attempt: Attempt, nodes: Mapping[int, NodeMeasures]) -> Measured:
    known = {index: nodes[index] for index in sorted(nodes) if index < len(attempt.nodes)}
    everyone = [(index, rank) for index, node in known.items() for rank in node.ranks]
    everyone.sort(key=lambda item: (item[1].rank, _all_steps(item[1]), item[1].HasField("joining")))
    everyone = [(index, rank) for index, rank in everyone if rank.rank >= 0]
    ranks = {rank.rank: rank for _, rank in everyone}
    node_of = {rank.rank: index for index, rank in everyone}
    trainings: list[dict[int, RankMeasures]] = [{} for _ in range(MAX_TRAININGS)]
    for number, rank in ranks.items():
        for training, measures in zip(trainings, (*rank.earlier, rank), strict=False):
            training[number] = measures
            if measures is not rank:  # an earlier training does not state its rank
                training[number] = RankMeasures(rank=number)
                training[number].MergeFrom(measures)
    # The last one may have made its optimizer, and no step.
    last = max(
        (i for i, one in enumerate(trainings) if any(r.steps for r in one.values())), default=0
    )
    earlier = tuple(Measured(attempt, known, one, node_of, (), True) for one in trainings[:last])
    return Measured(attempt, known, trainings[last], node_of, earlier)


def _all_steps(rank: RankMeasures) -> int:
    return rank.steps + sum(one.steps for one in rank.earlier)


def replicas_of(rank: RankMeasures) -> tuple[int, ...]:
    """The ranks that average their gradients with this one, and so should have other data."""
    trained = [replica for replica in rank.replicas if replica.trained_through] or rank.replicas
    return tuple(trained[0].ranks if trained else rank.reducers)


def takes_a_share(rank: RankMeasures) -> bool:
    """Whether every rank loads all the data, and the script then picks this rank's part."""
    feed, count = rank.feed, len(replicas_of(rank))
    if any(one.shard.count > 1 for one in feed.passes):
        return False  # the input's first dimension is then not the batch's, as with time first
    share = feed.given_per_step * count
    return count > 1 and share > 0 and abs(feed.loaded_per_step - share) <= 0.05 * share


def discarding(rank: RankMeasures) -> bool:
    discards = rank.discards
    least = max(DISCARDING_STEPS, DISCARDING_SHARE * discards.of_steps)
    return discards.steps >= least and 0 < discards.lost <= discards.backwards


def whole(value: float) -> int | None:
    return round(value) if 0.5 < value < MOST else None


def steps_per_epoch(rank: RankMeasures) -> int | None:
    feed = rank.feed
    if feed.batches_per_step < 0.5:
        return None
    return whole(math.ceil(feed.epoch_batches / feed.batches_per_step))


def has_loader(feed: Feed) -> bool:
    return feed.HasField("loader")


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / max(len(listed), 1)
