"""The measures of all of an attempt's nodes, by rank."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from muster_proto.finding_pb2 import Frame, Site
from muster_proto.job_pb2 import Attempt
from muster_proto.measures_pb2 import Feed, NodeMeasures, RankMeasures


@dataclass(frozen=True)
class Measured:
    attempt: Attempt
    # By their place in the attempt.
    nodes: dict[int, NodeMeasures]
    # In order. Of two processes with one number, the one that trained more.
    ranks: dict[int, RankMeasures]
    node_of: dict[int, int]

    @property
    def ended(self) -> bool:
        return self.attempt.HasField("ended_at")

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
    everyone.sort(key=lambda item: (item[1].rank, item[1].steps, item[1].HasField("joining")))
    everyone = [(index, rank) for index, rank in everyone if rank.rank >= 0]
    ranks = {rank.rank: rank for _, rank in everyone}
    return Measured(attempt, known, ranks, {rank.rank: index for index, rank in everyone})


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


def has_loader(feed: Feed) -> bool:
    return feed.HasField("loader")


def mean(values: Iterable[float]) -> float:
    listed = list(values)
    return sum(listed) / max(len(listed), 1)
