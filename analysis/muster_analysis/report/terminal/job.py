"""A job's report, for the terminal."""

from collections.abc import Iterator

from muster_analysis.report import ranking
from muster_analysis.report.contents import known_origins, outcome_of
from muster_analysis.report.events import describe
from muster_analysis.report.terminal.findings import findings_lines
from muster_analysis.report.terminal.machine import matrix_lines, plan_lines
from muster_analysis.report.terminal.profile import profile_lines
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import heading, table_lines
from muster_analysis.report.terminal.training import NO_FIGURES, training_lines
from muster_analysis.report.times import times_of
from muster_analysis.report.view import View
from muster_proto import job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Attempt, JobInfo, Report
from muster_proto.util import text

BRIEF_EVENTS = 20
BRIEF_MEMBERS = 50

_COLOURS = {job_pb2.JOB_STATE_SUCCEEDED: "green", job_pb2.JOB_STATE_CANCELLED: "yellow"}


def state_colour(job: JobInfo) -> str:
    return _COLOURS.get(job.state, "red" if specs.has_ended(job) else "cyan")


def headline(report: Report, view: View) -> str:
    """Such as "job r3 (train, simulated) hung after 12 s and 2 attempts, having waited 3 min"."""
    job, attempts = report.job, len(report.attempts)
    name = job.name + (", simulated" if job.simulated else "")
    if job.counts:
        return f"sweep {job.id} ({name}) has {ranking.counts_in_words(job)}"
    state = word(job_pb2.JobState, job.state)
    if job.state in (job_pb2.JOB_STATE_REJECTED, job_pb2.JOB_STATE_CANCELLED):
        state = f"was {state}"
    elif not specs.has_ended(job):
        state = f"is {'in ' if job.state == job_pb2.JOB_STATE_PREFLIGHT else ''}{state}"
    line = f"job {job.id} ({name}) {state}"
    if (times := times_of(job, view.now, report.attempts)) is None:
        return line
    waited = text.duration(times.waited_s)
    if times.ran_s is None:
        return f"{line} after waiting {waited}"
    line += f" after {text.duration(times.ran_s)}"
    line += f" and {attempts} attempts" if attempts > 1 else ""
    return line + (f", having waited {waited}" if times.waited_s >= 1 else "")


def attempt_heading(attempt: Attempt, view: View) -> str:
    heading = f"attempt {attempt.number}"
    if attempt.HasField("launched_at"):
        heading += f", launched {view.local_time(attempt.launched_at):%Y-%m-%d %H:%M:%S}"
    if attempt.HasField("launched_at") and attempt.HasField("ended_at"):
        ran = text.duration(attempt.ended_at - attempt.launched_at)
        heading += f", {outcome_of(attempt)} after {ran}"
    return heading


def has_next_plan(report: Report) -> bool:
    """Whether a look for the cause, with no restart left, found a plan that differs."""
    if not (report.attempts and specs.has_ended(report.job) and report.plan.nodes):
        return False
    old, new = report.attempts[-1].nodes[0], report.plan.nodes[0]
    return bool(new.gpus) and (old.gpus, dict(old.env)) != (new.gpus, dict(new.env))


def next_plan_lines(report: Report) -> Iterator[str]:
    if has_next_plan(report):
        yield styled("No restart was left. Run the job again, and it gets this:", bold=True)
        yield from plan_lines(report.plan, name_nodes=bool(report.job.owner))


def history_lines(report: Report, view: View, *, full: bool) -> Iterator[str]:
    events = report.events if full else report.events[-BRIEF_EVENTS:]
    if events:
        hidden = len(report.events) - len(events)
        yield ""
        yield styled(f"history, less its first {hidden}" if hidden else "history", bold=True)
    name_nodes = bool(report.job.owner) or any(len(event.nodes) > 1 for event in events)
    for event in events:
        words = describe(event, name_nodes=name_nodes)
        yield styled(f"  {view.local_time(event.at):%Y-%m-%d %H:%M:%S}  {words}")


def report_lines(report: Report, view: View, *, full: bool) -> Iterator[str]:
    yield styled(headline(report, view), state_colour(report.job), bold=True)
    yield styled(f"command: {report.job.command}")
    if full and (known := known_origins(report)):
        yield styled(text.one_line("; ".join(known)))
    if report.job.sweep:
        yield styled(f"one of the jobs of sweep {report.job.sweep}")
    if report.job.activity:
        yield styled(report.job.activity)
    if report.findings:
        yield ""
        yield from findings_lines(report.findings, view, full=full)
    yield from _member_lines(report, view, full=full)
    for attempt in report.attempts:
        yield ""
        yield styled(attempt_heading(attempt, view), bold=True)
        yield from plan_lines(attempt, name_nodes=bool(report.job.owner))
        yield from training_lines(attempt.training, attempt.metrics, view, full=full)
        if attempt.outcome == job_pb2.JOB_STATE_SUCCEEDED and _has_no_figures(attempt):
            yield styled(f"training: no figures, since {NO_FIGURES}", dim=True)
    if report.HasField("profile"):
        yield ""
        shown = {found.code for found in report.findings}
        yield from profile_lines(report.profile, view, full=full, shown=shown)
    if has_next_plan(report):
        yield ""
        yield from next_plan_lines(report)
    yield from history_lines(report, view, full=full)
    for node in latest(report).nodes if full else ():
        if node.machine.links:
            yield ""
            yield from matrix_lines(node.machine)


def _member_lines(report: Report, view: View, *, full: bool) -> Iterator[str]:
    if members := report.sweep.jobs:
        headings, *rows = ranking.table(members if full else members[:BRIEF_MEMBERS])
        yield ""
        yield from table_lines([heading(*headings), *rows], view.columns)
        if rest := len(members) - len(rows):
            yield styled(f"and {rest} more; `muster report {report.job.id}` lists them")


def _has_no_figures(attempt: Attempt) -> bool:
    return attempt.HasField("launched_at") and not attempt.training.steps


def latest(report: Report) -> Attempt:
    """The attempt with the newest view of the machine."""
    return report.plan if report.HasField("plan") or not report.attempts else report.attempts[-1]
