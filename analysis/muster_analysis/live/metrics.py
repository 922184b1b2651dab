"""Finding the numbers of --metric in a job's output, and keeping a bounded curve of each."""

import collections
import math
import re
from collections.abc import Iterable

from muster_proto.metric_pb2 import Metric
from muster_proto.service_pb2 import LogChunk
from muster_proto.specs import MAX_METRIC_NAME, MAX_METRICS

MAX_POINTS = 256
# Of a flood, only this much before a batch's last mention of a name is searched.
SEARCHED_BYTES = 32 << 10
# Enough for a name and its value, which may be cut anywhere between two batches.
CARRIED_BYTES = 256
# Ranks print the same line at nearly the same time, and any of them may be heard first.
SAME_LINE_S = 2.0

_COLOURS = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_VALUE = (
    rb"""(?:["']?[ \t]*[=:][ \t]*["']?(?:(?:tensor|array|np\.float\d+)\(\[?)?"""
    rb"|[ \t]+(?=[-+]?\d*\.\d))"
    # Something must follow, or its last digits may be yet to come.
    rb"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?=[^\deE.]|\.\D)|(?i:nan|inf)(?=\W)))"
)


class _Follower:
    def __init__(self, metric: Metric) -> None:
        self.metric, self._name = metric, metric.name.encode()
        # The name comes first, so that the search can skip to it.
        name = re.escape(self._name)
        self._pattern = re.compile(rb"%s(?<![\w/.-]%s)%s" % (name, name, _VALUE))
        self.carried: dict[tuple[int, int], bytes] = {}
        self._first_at = -math.inf

    def hear(self, rank: int, stream: int, data: bytes, step: int, now: float) -> bool:
        metric = self.metric
        if metric.count and _precedence(rank) > _precedence(metric.rank):
            return False
        data = self.carried.get((rank, stream), b"") + data
        values, end = [], 0
        if (last := data.rfind(self._name)) >= 0:
            if (start := last - SEARCHED_BYTES) > 0:
                data = b"_" + data[start:]  # it may begin within a longer name
            data = _COLOURS.sub(b"", data)
            for match in self._pattern.finditer(data):
                values.append((float(match[1]), _is_in_bar(data, match.start())))
                end = match.end()
        self.carried[rank, stream] = data[max(end, len(data) - CARRIED_BYTES) :]
        if values and rank != metric.rank and now - self._first_at < SAME_LINE_S:
            metric.CopyFrom(Metric(name=metric.name))
        count = metric.count
        for value, in_bar in values:
            # A progress bar shows the same value each time that it is drawn.
            if not (in_bar and metric.HasField("last") and value == metric.last):
                self._first_at = self._first_at if metric.count else now
                _add(metric, value, rank, step)
        return metric.count != count


class Metrics:
    """One attempt's."""

    def __init__(self, names: Iterable[str], stored: Iterable[Metric] = ()) -> None:
        known = {metric.name: metric.SerializeToString() for metric in stored}
        self._followers = [
            _Follower(Metric.FromString(known[name]) if name in known else Metric(name=name))
            for name in list(names)[:MAX_METRICS]
            if 0 < len(name) <= MAX_METRIC_NAME
        ]

    def finish(self, step: int, now: float) -> None:
        """The output has ended, perhaps in the middle of a line."""
        for follower in self._followers:
            for rank, stream in list(follower.carried):
                follower.hear(rank, stream, b"\n", step, now)

    def __bool__(self) -> bool:
        return bool(self._followers)

    @property
    def curves(self) -> list[Metric]:
        return [follower.metric for follower in self._followers]

    def hear(self, chunks: Iterable[LogChunk], step: int, now: float) -> bool:
        """Whether there was a new value."""
        writers = collections.defaultdict(list)
        for chunk in chunks:
            writers[chunk.rank, chunk.stream].append(chunk.data)
        news = False
        for rank, stream in sorted(writers, key=lambda writer: _precedence(writer[0])):
            data = b"".join(writers[rank, stream])
            for follower in self._followers:
                news |= follower.hear(rank, stream, data, step, now)
        return news


def latest(metrics: Iterable[Metric]) -> list[Metric]:
    """Without their curves."""
    return [
        Metric(name=one.name, count=one.count, last=one.last if one.HasField("last") else None)
        for one in metrics
    ]


def _precedence(rank: int) -> float:
    return rank if rank >= 0 else math.inf


def _is_in_bar(data: bytes, place: int) -> bool:
    start = max(place - 4 * CARRIED_BYTES, 0)
    return data.rfind(b"\r", start, place) > data.rfind(b"\n", start, place)


def _add(metric: Metric, value: float, rank: int, step: int) -> None:
    finite = math.isfinite(value)
    metric.ClearField("last")
    if finite:
        first = not metric.HasField("lowest")
        metric.lowest = value if first else min(metric.lowest, value)
        metric.highest = value if first else max(metric.highest, value)
        metric.last = value
    before, every = _stride(metric.count), _stride(metric.count + 1)
    metric.count, metric.rank = metric.count + 1, rank
    points = metric.points
    for place in reversed(range(len(points)) if every != before else range(len(points))[-1:]):
        if (points[place].number - 1) % every:
            del points[place]
    points.add(number=metric.count, step=step, value=value if finite else None)


def _stride(count: int) -> int:
    """A power of two, so that the points that are kept were all kept before."""
    return 1 << (count // (MAX_POINTS - 1)).bit_length()
