"""A page's HTML, and what a browser that has the last needs to make the next."""

import functools
import urllib.parse
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from muster.console.output import view
from muster_analysis.live import activity, nodes, words
from muster_analysis.live.tracker import progress_of
from muster_analysis.report import html
from muster_analysis.report.events import describe
from muster_analysis.report.times import times_of
from muster_proto import job_pb2, live_pb2, specs
from muster_proto.contract_json import word
from muster_proto.util import quantities

_LOADER = jinja2.PackageLoader("muster.dashboard")


@functools.cache
def environment() -> jinja2.Environment:
    made = html.environment(_LOADER)
    made.auto_reload = False
    made.globals.update(
        activity=activity,
        words=words,
        quantities=quantities,
        describe_event=describe,
        describe_process=nodes.describe_process,
        has_ended=specs.has_ended,
        times_of=times_of,
        progress_of=progress_of,
        state_of=lambda info: word(job_pb2.JobState, info.state),
        activity_of=lambda rank: word(live_pb2.RankActivity, rank.activity),
        address=address,
    )
    return made


def address(*parts: object, **query: object) -> str:
    """Of a page. Empty values are left out."""
    path = "/".join(urllib.parse.quote(str(part), safe="") for part in parts)
    given = {name: value for name, value in query.items() if value not in ("", None)}
    return f"/{path}" + (f"?{urllib.parse.urlencode(given, doseq=True)}" if given else "")


def render(template: str, **values: Any) -> Markup:
    """The policy allows no style attribute, so live.js applies the report's sizes itself.

    Text cannot look like one, since its quotes are escaped.
    """
    made = environment().get_template(template).render({"view": view(), **values})
    return Markup(made.replace(' style="', ' data-style="'))


def changes(old: Sequence[str], new: Sequence[str]) -> list[str | list[int]]:
    """Each entry is a new line, or the start and the end of a run of old ones."""
    places = {line: place for place, line in enumerate(old)}
    entries: list[str | list[int]] = []
    for line in new:
        run = entries[-1] if entries else None
        if isinstance(run, list) and run[1] < len(old) and old[run[1]] == line:
            run[1] += 1
        else:
            entries.append([places[line], places[line] + 1] if line in places else line)
    return entries
