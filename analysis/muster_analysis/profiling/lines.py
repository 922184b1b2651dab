"""The user's own lines by their share of each rank's time, and where ranks differ."""

import bisect
import collections
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from muster_analysis.findings import frames
from muster_analysis.profiling.blame import BACKWARD_PASS, LOADER_WORKERS, SLOWER_RANKS, Blame, Path
from muster_analysis.profiling.recordings import Place, Recording
from muster_proto.profile_pb2 import LineShare, RankDifference

LEAST_SHARE = 0.005
LINES_OF_RANK, MAX_LINES = 20, 400
# Sampling and a busy machine can make smaller differences.
LEAST_DIFFERENCE = 0.1
MAX_DIFFERENCES = 8

_WRAPPERS = {
    "wrapper", "wrapped", "inner", "_wrapped_call_impl", "_call_impl", "decorate_context",
    "__call__", "_fn", "compile_wrapper", "__next__", "_next_data", "fetch", "loader workers",
}  # fmt: skip

_is_library = functools.lru_cache(maxsize=4096)(frames.is_library)

# A file and a line in it.
Key = tuple[str, int]


@dataclass
class Line:
    place: Place
    share: float = 0.0
    in_loader: float = 0.0
    in_backward: float = 0.0
    callees: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    callers: dict[Place, float] = field(default_factory=lambda: collections.defaultdict(float))

    def message(self, rank: int) -> LineShare:
        place, caller = self.place, max(self.callers, key=self.callers.__getitem__, default=None)
        return LineShare(
            rank=rank,
            file=place.file,
            line=place.line,
            share=min(self.share, 1.0),
            function=place.function,
            source=place.source,
            callee=max(self.callees, key=self.callees.__getitem__),
            in_loader=self.in_loader > self.share / 2,
            in_backward=self.in_backward > self.share / 2,
            caller=caller and caller.frame(),
        )


def lines_of(blame: Blame, wanted: Callable[[Path], bool] = lambda _: True) -> dict[Key, Line]:
    """Costliest first. The time in a library counts for the user's line that called it."""
    lines: dict[Key, Line] = {}
    for path, waited in blame.paths.items():
        (places, callee), share = path, waited + blame.overlapped.get(path, 0.0)
        if share <= 0 or not places or places[-1] == SLOWER_RANKS or not wanted(path):
            continue
        own = _own_depths(places)
        place = places[own[-1]]
        line = lines.setdefault((place.file, place.line), Line(place))
        line.share += share
        line.in_loader += share * (LOADER_WORKERS in places)
        line.in_backward += share * (BACKWARD_PASS in places)
        called = (p.function for p in places[own[-1] + 1 :] if p.function not in _WRAPPERS)
        line.callees[next(called, callee)] += share
        outer = [places[depth] for depth in own if places[depth][:2] != place[:2]]
        if outer:
            line.callers[outer[-1]] += share
    return dict(sorted(lines.items(), key=lambda item: -item[1].share))


def at_moments(recording: Recording, moments: Iterable[int]) -> Iterator[Place]:
    """The user's line on which the training thread was at each."""
    for moment in moments:
        after = bisect.bisect_right(recording.training, moment, key=lambda sample: sample.began)
        if after and (places := recording.training[after - 1].stack.places):
            yield places[_own_depths(places)[-1]]


def _own_depths(places: Sequence[Place]) -> list[int]:
    """The user's program may itself be an installed package."""
    if own := [depth for depth, place in enumerate(places) if not _is_library(place.file)]:
        return own
    chosen = frames.user_frame(shown := [place.frame() for place in places])
    return [max(depth for depth, frame in enumerate(shown) if frame is chosen)]


def by_rank(lines: dict[int, dict[Key, Line]]) -> list[LineShare]:
    found = [
        line.message(rank)
        for rank, own in lines.items()
        for line in list(own.values())[:LINES_OF_RANK]
        if line.share >= LEAST_SHARE
    ]
    return sorted(found, key=lambda line: -line.share)[:MAX_LINES]


def differences(lines: dict[int, dict[Key, Line]]) -> list[RankDifference]:
    found = []
    for key, shares in _shares(lines).items():
        usual = statistics.median_low(shares.values())
        if more := {r: s - usual for r, s in shares.items() if s - usual >= LEAST_DIFFERENCE}:
            at, extra = lines[min(more)][key].place.frame(), statistics.mean(more.values())
            found.append(RankDifference(ranks=sorted(more), at=at, extra_share=extra))
    return sorted(found, key=lambda one: -one.extra_share)[:MAX_DIFFERENCES]


def overall(lines: dict[int, dict[Key, Line]]) -> list[LineShare]:
    """One entry for each line. A step waits for its slowest ranks, so theirs is the share."""
    found = []
    for key, shares in _shares(lines).items():
        most = max(shares.values())
        least = max(most - LEAST_DIFFERENCE, most / 4) if most >= LEAST_DIFFERENCE / 2 else 0
        ranks = sorted(rank for rank, share in shares.items() if share >= least)
        slowest = max(shares, key=shares.__getitem__)
        line = lines[slowest][key].message(slowest)
        line.share = min(statistics.mean(shares[rank] for rank in ranks), 1.0)
        line.ranks.extend(ranks)
        found.append(line)
    return sorted(found, key=lambda line: -line.share)[:LINES_OF_RANK]


def _shares(lines: dict[int, dict[Key, Line]]) -> dict[Key, dict[int, float]]:
    """Every rank's, for the lines that matter on any."""
    notable = [
        (line.share, key)
        for own in lines.values()
        for key, line in list(own.items())[:LINES_OF_RANK]
        if line.share >= LEAST_SHARE
    ]
    keys = list(dict.fromkeys(key for _, key in sorted(notable, reverse=True)))[:MAX_LINES]
    return {
        key: {rank: own[key].share if key in own else 0.0 for rank, own in lines.items()}
        for key in keys
    }
