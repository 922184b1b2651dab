"""A job's report as one HTML file that needs nothing else.

The modules beside this one work out what to draw, and the templates draw it. There is no script
on the page, so that it survives mail filters and can forbid scripts outright.
"""

import functools
import operator
from typing import Any

import jinja2
from markupsafe import Markup

from muster_analysis.report.contents import known_origins, trained_attempt
from muster_analysis.report.html import (
    charts,
    curves,
    findings,
    pairs,
    profile,
    steps,
    timeline,
    verdict,
)
from muster_analysis.report.terminal.findings import describe_frame
from muster_analysis.report.terminal.training import NO_FIGURES
from muster_analysis.report.terminal.training_tables import settings, tables
from muster_analysis.report.view import View
from muster_proto import finding_pb2
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Report
from muster_proto.util import text


def page(report: Report, view: View) -> str:
    return environment().get_template("page.html").render(parts(report, view))


def parts(report: Report, view: View) -> dict[str, Any]:
    """What the templates draw. The dashboard's page of a job is made of the same."""
    # The page's head says that a run is simulated.
    shown = [f for f in report.findings if not (f.code == "simulated" and report.job.simulated)]
    codes = {found.code for found in shown}
    cards = findings.cards([*shown, *(f for f in report.profile.findings if f.code not in codes)])
    attempt = trained_attempt(report)
    return {
        "view": view,
        "job": report.job,
        "origins": known_origins(report),
        "verdict": verdict.verdict(report, view),
        "cards": cards,
        "several_attempts": len(report.attempts) > 1,
        "matrices": pairs.matrices(report),
        "timeline": timeline.timeline(report, view.now),
        "training": _training(report, view),
        "charts": curves.charts(attempt.training, attempt.metrics),
        "profile": profile.section(report.profile, view) if report.HasField("profile") else None,
        "launched": any(attempt.HasField("launched_at") for attempt in report.attempts),
    }


def _training(report: Report, view: View) -> dict[str, object] | None:
    attempt = trained_attempt(report)
    if not attempt.HasField("training"):
        return None
    training = attempt.training
    slow = [f for f in report.findings if f.code == "straggler" and f.attempt == attempt.number]
    which = f", in attempt {attempt.number}" if len(report.attempts) > 1 else ""
    if training.earlier:
        which += f", in the last of {len(training.earlier) + 1} trainings"
    return {
        "which": which,
        "clock": steps.clock(training, view),
        "steps": steps.steps(training, {rank for found in slow for rank in found.ranks}),
        "undrawn": curves.undrawn(training, any(node.gpus for node in attempt.nodes)),
        "settings": settings(training),
        "tables": tables(training, view),
    }


@functools.cache
def environment(*more: jinja2.BaseLoader) -> jinja2.Environment:
    """With `more` templates, which may use these."""
    own = jinja2.PackageLoader("muster_analysis.report", "html")
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*more, own]),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        BOX=charts.BOX,
        NO_FIGURES=NO_FIGURES,
        text=text,
        describe_frame=describe_frame,
        frame_runs=findings.frame_runs,
        severity=lambda found: word(finding_pb2.Severity, found.severity),
    )
    environment.filters.update(share=_share, with_code=_with_code)
    environment.tests.update(contains=operator.contains)
    return environment


def _printable(value: object) -> object:
    """A log's colour codes would show as litter."""
    return text.visible(value) if type(value) is str else value


def _share(value: float) -> str:
    return f"{round(100 * min(max(value, 0), 1), 2):g}%"


def _with_code(sentence: str) -> Markup:
    """Sets what stands between backticks as code. `format` and `join` escape their arguments."""
    parts = text.visible(sentence).split("`")
    if len(parts) % 2 == 0:
        parts = ["`".join(parts)]
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(p) if place % 2 else p for place, p in enumerate(parts))
