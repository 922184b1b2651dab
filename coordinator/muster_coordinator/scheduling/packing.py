"""Which GPU a job that wants only a share of one goes to."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from muster_proto import specs
from muster_proto.hardware_pb2 import Gpu


class Card(NamedTuple):
    """A GPU that is shared, and its memory that is promised to no job."""

    gpu: Gpu
    spare_bytes: int


def open_cards(shares: Iterable[tuple[Gpu, int]]) -> list[Card]:
    """Those that can take another job, fullest first."""
    gpus, sizes = {}, collections.defaultdict(list)
    for gpu, size in shares:
        gpus[gpu.index] = gpu
        sizes[gpu.index].append(size)
    cards = [
        Card(gpu, gpu.memory_bytes - sum(sizes[index]))
        for index, gpu in gpus.items()
        if len(sizes[index]) < specs.MAX_SHARERS and gpu.compute_mode != "exclusive"
    ]
    return sorted(cards, key=lambda card: (card.spare_bytes, card.gpu.index))


def choose(size: int, shared: Iterable[Card], empty: Iterable[Gpu]) -> Gpu | None:
    """An empty GPU is the last resort, and then the smallest, so that whole ones stay free."""
    fitting = [card.gpu for card in shared if card.spare_bytes >= size]
    fitting += sorted((g for g in empty if g.memory_bytes >= size), key=lambda g: g.memory_bytes)
    return fitting[0] if fitting else None
