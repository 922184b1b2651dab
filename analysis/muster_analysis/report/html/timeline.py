"""A job's queueing, preflights and runs on one axis of time."""

from dataclasses import dataclass

from muster_analysis.report.contents import outcome_of
from muster_analysis.report.html.axes import Tick, time_ticks
from muster_analysis.report.terminal.job import has_next_plan
from muster_analysis.report.terminal.machine import describe_node, some_names
from muster_proto import hardware_pb2, specs
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Attempt, Report
from muster_proto.util import text
from muster_proto.util.quantities import seconds


@dataclass(frozen=True)
class Span:
    # "queued", "preflight", or how the run ended.
    kind: str
    # Shares of the axis.
    start: float
    length: float


@dataclass(frozen=True)
class Lane:
    name: str
    spans: list[Span]
    # Such as "preflight 2.1 s, then hung after 14 s".
    story: str
    # Where the ranks ran, and why there.
    plan: list[tuple[str, str]]
    rehearsals: list[str]


@dataclass(frozen=True)
class Timeline:
    lanes: list[Lane]
    ticks: list[Tick]


def timeline(report: Report, now: float) -> Timeline:
    attempts = [(f"Attempt {attempt.number}", attempt) for attempt in report.attempts]
    if report.HasField("plan"):
        attempts.append(("Last check" if attempts else "Preflight", report.plan))
    start = report.job.submitted_at
    times = [t for _, a in attempts for t in (a.began_at, a.launched_at, a.ended_at)]
    end = max(start, report.job.ended_at if specs.has_ended(report.job) else now, *times)
    total = end - start if start else 0.0

    lanes, free_at = [], start
    before: list[tuple[str, str]] = []
    for name, attempt in attempts:
        periods = _periods(attempt, free_at, end) if total > 0 and attempt.began_at else []
        spans = [Span(kind, (a - start) / total, (b - a) / total) for kind, a, b in periods]
        story = ", then ".join(_told(kind, b - a) for kind, a, b in periods)
        plan = _plan(attempt)
        shown = [("", "The same plan.")] if plan and plan == before else plan
        if attempt is attempts[-1][1] and has_next_plan(report):
            shown = [("No restart was left. Run the job again, and it gets this:", ""), *plan]
        lanes.append(Lane(name, spans, story, shown, _rehearsals(attempt)))
        before = plan
        free_at = periods[-1][2] if periods else free_at
    return Timeline(lanes, time_ticks(total) if total > 0 else [])


def _periods(attempt: Attempt, free_at: float, end: float) -> list[tuple[str, float, float]]:
    """Clamped into order, since the clock may have been set back meanwhile."""
    began = max(attempt.began_at, free_at)
    ended = max(attempt.ended_at or end, began)
    launched = min(max(attempt.launched_at or ended, began), ended)
    # Every job spends an instant in the queue.
    periods = [("queued", free_at, began)] if began - free_at >= 1 else []
    periods.append(("preflight", began, launched))
    if attempt.HasField("launched_at"):
        outcome = outcome_of(attempt) if attempt.outcome else "running"
        periods.append((outcome, launched, ended))
    return periods


def _plan(attempt: Attempt) -> list[tuple[str, str]]:
    """One entry for nodes that are alike. A node of a rejected job was given nothing."""
    alike: dict[tuple[str, str], list[str]] = {}
    for node in attempt.nodes:
        if node.gpus or node.ranks or attempt.HasField("launched_at"):
            alike.setdefault((describe_node(node), node.reason), []).append(node.name)
    return [
        (f"{some_names(names)}: {what}.", text.sentence(why) if why else "")
        for (what, why), names in alike.items()
    ]


def _rehearsals(attempt: Attempt) -> list[str]:
    lines = []
    for result in attempt.rehearsals:
        setting = f" with {text.settings(result.env)}" if result.env else ""
        outcome = word(hardware_pb2.RehearsalOutcome, result.outcome).replace("-", " ")
        facts = ", ".join([outcome, *result.transports])
        speed = f", bus bandwidth {result.bus_gbps:.1f} GB/s" if result.bus_gbps else ""
        lines.append(f"Rehearsal{setting}: {facts}{speed}.")
    return list(dict.fromkeys(lines))


def _told(kind: str, length_s: float) -> str:
    link = "for" if kind in ("queued", "preflight", "running") else "after"
    return f"{kind.replace('-', ' ')} {link} {seconds(length_s)}"
