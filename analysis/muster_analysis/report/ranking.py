"""Many jobs in the order of one number, as rows, JSON and CSV."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from muster_analysis.live.tracker import last_figures
from muster_analysis.report.contents import trained_attempt
from muster_proto import job_pb2
from muster_proto.contract_json import SCHEMA, to_json, word
from muster_proto.job_pb2 import JobInfo, JobState, Member, Report
from muster_proto.util import text

LOSS = "loss"

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def member_of(info: JobInfo) -> Member:
    """A loss that the script prints, and that --metric follows, beats the audit's."""
    member = Member(id=info.id, name=info.name, state=info.state, cause=info.cause)
    member.parameters.update(info.parameters)
    if info.last.HasField("step"):
        member.steps = info.last.step
    for name, known, value in (
        (LOSS, info.last.HasField("loss"), info.last.loss),
        *((one.name, one.HasField("last"), one.last) for one in info.last.metrics if one.count),
    ):
        member.metrics.pop(name, None)
        if known and math.isfinite(value):
            member.metrics[name] = value
    return member


def members_of(report: Report) -> list[Member]:
    """A sweep's jobs, or the one job."""
    if report.HasField("sweep"):
        return list(report.sweep.jobs)
    info = JobInfo()
    info.CopyFrom(report.job)
    info.last.CopyFrom(last_figures(trained_attempt(report)))
    return [member_of(info)]


@dataclass(frozen=True)
class Ranking:
    # Best first.
    members: list[Member]
    metric: str
    highest: bool

    @property
    def order(self) -> str:
        return f"{'highest' if self.highest else 'lowest'} final {self.metric} first"

    def best(self, count: int) -> list[Member]:
        """Those worth drawing. One whose loss has blown up would flatten the others' curves."""
        valued = [member for member in self.members if self.metric in member.metrics]
        return (valued or self.members)[:count]

    def place_of(self, index: int) -> str:
        """Only a job that has succeeded has a final value."""
        member = self.members[index]
        final = member.state == job_pb2.JOB_STATE_SUCCEEDED and self.metric in member.metrics
        return str(index + 1) if final else ""


def rank(members: Iterable[Member], metric: str = LOSS, *, highest: bool = False) -> Ranking:
    """A job that crashed while it was ahead has not won, so it follows those that succeeded."""

    def key(member: Member) -> tuple[bool, bool, float]:
        value = member.metrics.get(metric)
        unfinished = member.state != job_pb2.JOB_STATE_SUCCEEDED
        return value is None, unfinished, (value or 0) * (-1 if highest else 1)

    return Ranking(sorted(members, key=key), metric, highest)


def table(members: Sequence[Member], first: str = LOSS, digits: int = 5) -> list[list[str]]:
    """The headings, then a row for each job. Parameters stand in for the name."""
    parameters = sorted({name for member in members for name in member.parameters})
    known = {name for member in members for name in member.metrics}
    metrics = sorted(known, key=lambda name: (name != first, name))
    columns: list[tuple[str, list[str]]] = [
        ("job", [member.id for member in members]),
        ("name", [m.name for m in members] if not all(m.parameters for m in members) else []),
        ("state", [word(JobState, member.state) for member in members]),
        *((name, [m.parameters.get(name, "") for m in members]) for name in parameters),
        *(
            (name, [f"{m.metrics[name]:.{digits}g}" if name in m.metrics else "" for m in members])
            for name in metrics
        ),
        ("steps", [str(member.steps or "") for member in members]),
        ("cause", [member.cause for member in members]),
    ]
    return [list(row) for row in zip(*([h, *c] for h, c in columns if any(c)), strict=True)]


def ranked_table(ranking: Ranking, digits: int = 5) -> list[list[str]]:
    rows = table(ranking.members, ranking.metric, digits)
    places = ["rank", *map(ranking.place_of, range(len(ranking.members)))]
    return [[place, *row] for place, row in zip(places, rows, strict=False)]


def ranking_json(ranking: Ranking) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "findings": [],
        "metric": ranking.metric,
        "highest": ranking.highest,
        "sweep": {"jobs": [to_json(member) for member in ranking.members]},
    }


def ranking_csv(ranking: Ranking) -> str:
    out = io.StringIO()
    rows = ranked_table(ranking, digits=12)
    csv.writer(out, lineterminator="\n").writerows(map(_not_a_formula, row) for row in rows)
    return out.getvalue()


def _not_a_formula(cell: str) -> str:
    """A spreadsheet would run it."""
    cell = text.one_line(cell)
    runs = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def counts_in_words(info: JobInfo) -> str:
    """Such as "12 jobs: 3 queued, 4 running, 5 succeeded"."""
    states = [word(JobState, state) for state in JobState.values()]
    each = ", ".join(f"{info.counts[state]} {state}" for state in states if state in info.counts)
    return f"{text.counted(sum(info.counts.values()), 'job')}: {each}"
