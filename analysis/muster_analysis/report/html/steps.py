"""Bars: each rank's mean step, all on one scale, and the parts of the wall clock."""

from dataclasses import dataclass

from muster_analysis.report import wall_clock
from muster_analysis.report.contents import measured
from muster_analysis.report.view import View
from muster_proto.audit_pb2 import RankTraining, StepTime, Training
from muster_proto.util.quantities import PART_NAMES, UNKNOWN, percent, seconds

# With more ranks than this, bars are thin and stand in columns.
ROOMY_RANKS = 16
# With more than this, the columns are folded behind the few ranks that stand out.
OPEN_RANKS = 64
_COLUMN = 16


@dataclass(frozen=True)
class Part:
    # "data", "compute", "peers", "pause", or "rest" for time that could not be told apart.
    kind: str
    # Of the longest step.
    share: float
    time: str


@dataclass(frozen=True)
class Bar:
    name: str
    parts: list[Part]
    total: str
    hint: str
    blamed: bool


@dataclass(frozen=True)
class Steps:
    # In full size: every rank, or of many, the mean and those that stand out.
    bars: list[Bar]
    # Every one of many ranks, under the names of their nodes.
    columns: list[tuple[str, list[Bar]]]
    folded: bool
    # The kind and the mean of each part.
    legend: list[tuple[str, str]]


def steps(training: Training, blamed: set[int]) -> Steps:
    ranks = sorted(training.ranks, key=lambda rank: rank.rank)
    longest = max(step.total_s for step in (training.step, *(rank.step for rank in ranks)))
    several_nodes = len({rank.node for rank in ranks}) > 1

    def bar(rank: RankTraining, name: str) -> Bar:
        return _bar(name, rank.step, longest, rank.rank in blamed)

    def named(rank: RankTraining) -> Bar:
        return bar(rank, f"Rank {rank.rank}" + (f" · {rank.node}" if several_nodes else ""))

    if 0 < len(ranks) <= ROOMY_RANKS:
        bars, columns = [named(rank) for rank in ranks], []
    else:
        mean = _bar("Mean", training.step, longest, False)
        bars = [mean, *map(named, _standing_out(ranks, blamed))]
        columns = [(node, [bar(r, str(r.rank)) for r in some]) for node, some in _columns(ranks)]
    every = (*bars, *(one for _, some in columns for one in some))
    legend = _legend(training.step)
    if any(part.kind == "rest" for one in every for part in one.parts):
        legend.append(("rest", "could not be split"))
    return Steps(bars, columns, len(ranks) > OPEN_RANKS, legend)


def clock(training: Training, view: View) -> list[Bar]:
    bars = []
    for part, share in wall_clock.shares(training):
        pause = part.kind in wall_clock.PAUSES
        colour = "compute" if part.kind == "steps" else "pause" if pause else "rest"
        name = wall_clock.name_of(part, view)
        name += f" × {part.count:,}" if part.HasField("count") else ""  # noqa: RUF001
        parts = [Part(colour, share, percent(share))]
        bars.append(Bar(name, parts, seconds(part.seconds), percent(share), False))
    return bars


def _bar(name: str, step: StepTime, longest: float, blamed: bool) -> Bar:
    if step.total_s <= 0:
        return Bar(name, [], UNKNOWN, "", blamed)
    times = {part: measured(step, part) for part in PART_NAMES}
    known = {part.removesuffix("_s"): time for part, time in times.items() if time}
    if (rest := step.total_s - sum(known.values())) > 0.01 * step.total_s:
        known["rest"] = rest
    parts = [Part(kind, time / longest, seconds(time)) for kind, time in known.items()]
    hint = ", ".join(f"{PART_NAMES[part]} {seconds(time)}" for part, time in times.items())
    return Bar(name, parts, seconds(step.total_s), hint, blamed)


def _standing_out(ranks: list[RankTraining], blamed: set[int]) -> list[RankTraining]:
    """Those to blame, and the two ends: the rank that others wait for, and one that waits."""
    timed = [rank for rank in ranks if rank.step.total_s > 0]
    timed.sort(key=lambda rank: rank.step.peers_s - rank.step.total_s)
    picks = [*[rank for rank in timed if rank.rank in blamed][:4], *timed[:1], *timed[-1:]]
    return list({rank.rank: rank for rank in picks}.values())


def _columns(ranks: list[RankTraining]) -> list[tuple[str, list[RankTraining]]]:
    nodes: dict[str, list[RankTraining]] = {}
    for rank in ranks:
        nodes.setdefault(rank.node, []).append(rank)
    return [
        (node, some[start : start + _COLUMN])
        for node, some in nodes.items()
        for start in range(0, len(some), _COLUMN)
    ]


def _legend(mean: StepTime) -> list[tuple[str, str]]:
    entries = []
    for part, name in PART_NAMES.items():
        time = measured(mean, part)
        share = time / mean.total_s if time is not None and mean.total_s > 0 else None
        entries.append((part.removesuffix("_s"), f"{name}: {percent(share)}"))
    return entries
