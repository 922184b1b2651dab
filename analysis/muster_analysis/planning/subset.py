"""Choosing the best set of GPUs.

In order, a set is better if it has no faulty pair, if its GPUs are of one model, if its slowest
pair is faster, if it has fewer faulty pairs, and if it cuts less bandwidth away from the GPUs that
stay free. The lowest numbers settle a tie.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from muster_analysis.planning import p2p
from muster_proto import hardware_pb2 as hw
from muster_proto.links import FAULTY, ends, nominal_gbps, nominal_host_gbps

# Every set is tried up to this many, which covers any request on 16 GPUs.
EXACT_SETS = math.comb(16, 8)
# Measured speeds this close count as equal, or noise would decide every choice.
SAME_SPEED = 0.92


class _Kind(NamedTuple):
    """All that matters about a pair."""

    faulty: bool
    mixed_models: bool
    distance: int
    speed: float
    host_speed: float


# Whether a set has a faulty pair, whether it mixes models, and its slowest speed, negated.
_Quality = tuple[bool, bool, float]


def links_among(links: Iterable[hw.Link], gpus: Iterable[int]) -> list[hw.Link]:
    chosen = set(gpus)
    return [link for link in links if link.pair.a in chosen and link.pair.b in chosen]


def host_speed(link: hw.Link) -> float:
    return link.host_gbps or nominal_host_gbps(link)


def speed(link: hw.Link, reach: int) -> float:
    """The best that the pair does safely, if NCCL uses P2P as far as `reach`."""
    if link.state in FAULTY or not p2p.offers_p2p(link) or p2p.distance(link) > reach:
        return host_speed(link)
    return link.direct_gbps or nominal_gbps(link)


def best_subset(
    gpus: Sequence[hw.Gpu], links: Iterable[hw.Link], count: int, reach: int
) -> list[int]:
    kinds = _kinds(gpus, links_among(links, (gpu.index for gpu in gpus)), reach)
    pool = sorted(gpu.index for gpu in gpus)
    while math.comb(len(pool), count) > EXACT_SETS:
        pool.remove(_worst_connected(pool, kinds))
    return _search(pool, kinds, count)


def _kinds(
    gpus: Sequence[hw.Gpu], links: list[hw.Link], reach: int
) -> dict[tuple[int, int], _Kind]:
    models = {gpu.index: gpu.model for gpu in gpus}
    rounded, top = {}, math.inf
    for value in sorted({s for k in links for s in (speed(k, reach), host_speed(k))}, reverse=True):
        top = top if value >= SAME_SPEED * top else value
        rounded[value] = top
    kinds = {}
    for link in links:
        a, b = ends(link)
        kinds[a, b] = kinds[b, a] = _Kind(
            link.state in FAULTY,
            models[a] != models[b],
            p2p.distance(link),
            rounded[speed(link, reach)],
            rounded[host_speed(link)],
        )
    return kinds


def _worst_connected(pool: list[int], kinds: dict[tuple[int, int], _Kind]) -> int:
    def badness(gpu: int) -> tuple[int, int, float, int]:
        own = [kinds[gpu, other] for other in pool if other != gpu]
        faults, mixed = sum(k.faulty for k in own), sum(k.mixed_models for k in own)
        return faults, mixed, -sum(k.speed for k in own), gpu

    return max(pool, key=badness)


def _scoring(kinds: set[_Kind]) -> tuple[dict[_Kind, int], Callable[[int], _Quality]]:
    """Bits for each kind of pair, and the quality of a set whose pairs have these bits.

    A kind has one bit for its speed and one for its speed through the host. They rise with the
    speed, so the lowest bit that applies is the slowest pair, and no set's pairs need walking.
    """
    routes = sorted((s, host, k) for k in kinds for host, s in enumerate((k.speed, k.host_speed)))

    def bits(wanted: Callable[[_Kind, int], bool]) -> int:
        return sum(1 << place for place, (_, host, k) in enumerate(routes) if wanted(k, host))

    def barring(nearest: float) -> tuple[int, int]:
        """The faulty pairs at this distance, and the routes in use once P2P stops short of them."""
        return (
            bits(lambda kind, _: kind.faulty and kind.distance == nearest),
            bits(lambda kind, host: host == (kind.distance >= nearest)),
        )

    bars = [barring(distance) for distance in sorted({k.distance for k in kinds if k.faulty})]
    direct, mixed = barring(math.inf)[1], bits(lambda kind, _: kind.mixed_models)

    def quality(present: int) -> _Quality:
        faulty, used = False, present & direct
        for faults, in_use in bars:
            if present & faults:
                faulty, used = True, present & in_use
                break
        slowest = routes[(used & -used).bit_length() - 1][0] if used else 0
        return faulty, bool(present & mixed), -slowest

    bit_of = dict.fromkeys(kinds, 0)
    for place, (_, _, kind) in enumerate(routes):
        bit_of[kind] |= 1 << place
    return bit_of, quality


def _search(pool: list[int], kinds: dict[tuple[int, int], _Kind], count: int) -> list[int]:
    """Walk all sets depth first, carrying each score forward instead of computing it anew."""
    bit_of, quality = _scoring(set(kinds.values()))
    rows = [[kinds.get((a, b)) for b in pool] for a in pool]
    bits = [[bit_of[k] if k else 0 for k in row] for row in rows]
    # Whole numbers, so that equal sets tie exactly. A fault outweighs any bandwidth.
    speeds = [[round(k.speed * 100) if k else 0 for k in row] for row in rows]
    fault = 1 + 2 * sum(map(sum, speeds))
    joining = [
        [fault * bool(k and k.faulty) - 2 * s for k, s in zip(row, speed_row, strict=True)]
        for row, speed_row in zip(rows, speeds, strict=True)
    ]
    alone = [sum(row) for row in speeds]

    best: tuple[_Quality, float, list[int]] = (True, True, math.inf), math.inf, []

    def extend(chosen: list[int], start: int, present: int, cost: int) -> None:
        nonlocal best
        if len(chosen) == count:
            best = min(best, (quality(present), cost, chosen))
            return
        for new in range(start, len(pool) - count + len(chosen) + 1):
            new_present, new_cost, new_bits, new_costs = present, cost, bits[new], joining[new]
            for old in chosen:
                new_present |= new_bits[old]
                new_cost += new_costs[old]
            extend([*chosen, new], new + 1, new_present, new_cost + alone[new])

    extend([], 0, 0, 0)
    return [pool[place] for place in best[2]]
