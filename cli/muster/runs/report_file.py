"""Reports on disk."""

import json
import os
import re
from pathlib import Path
from typing import Any

from muster.console.output import say, view
from muster.errors import BadInput
from muster_proto.contract_json import SCHEMA, from_json, to_json
from muster_proto.job_pb2 import Report
from muster_proto.util.decoding import decode
from muster_proto.util.files import FileError, read_whole, replace_whole

MAX_BYTES = 256 << 20
# The pair matrix grows with the square of this.
MAX_GPUS = 256


def check_destination(path: Path, endings: tuple[str, ...] = (".json", ".html")) -> None:
    """Before the job starts, so that a night's run does not end with nowhere to write."""
    if path.suffix.lower() not in endings:
        raise BadInput(f"the report's name must end in {' or '.join(endings)}, not {path.name}")
    if not path.parent.is_dir():
        raise BadInput(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"cannot write {path}")


def write_report(report: Report, path: Path) -> None:
    """Whole or not at all. Raises OSError."""
    if path.suffix.lower() == ".html" and report.HasField("sweep"):
        from muster_analysis.report import ranking
        from muster_analysis.report.html.overlays import ranking_page

        content = ranking_page(f"sweep {report.job.id}", ranking.rank(report.sweep.jobs), [])
    elif path.suffix.lower() == ".html":
        from muster_analysis.report.html import page

        content = page(report, view())
    else:
        content = json_text(to_json(report))
    replace_whole(path.resolve(), content)


def json_text(data: Any) -> str:
    return json.dumps(data, indent=2) + "\n"


def save_report(report: Report, path: Path) -> None:
    """At a job's end, whose exit code a failure here must not hide."""
    try:
        write_report(report, path)
    except OSError as error:
        say(f"cannot write {path}: {error.strerror}")


def read_report(path: Path) -> Report:
    """A file that may have been saved again, edited or pasted."""
    return _report_in(path, decode(_bytes_of(path)), only_job=False)


def read_own_report(path: Path, *, only_job: bool = False) -> Report:
    """One that only Muster has written, in ASCII. `only_job` is quicker."""
    return _report_in(path, _bytes_of(path).decode(errors="replace"), only_job=only_job)


def _report_in(path: Path, content: str, *, only_job: bool) -> Report:
    """Raises BadInput for anything that could not be shown truthfully."""
    data = _parse(path, content)
    if not isinstance(data, dict) or "schema" not in data:
        raise BadInput(f"{path} is not the report of a Muster job")
    # First, since a newer schema may have renamed anything else.
    if isinstance(data["schema"], int | float) and data["schema"] > SCHEMA:
        raise BadInput(
            f"{path} has schema {data['schema']}, from a newer Muster; this one reads {SCHEMA}. "
            "Upgrade Muster to read it."
        )
    if "job" not in data:
        other = "; it looks like the output of doctor, diagnose or compare" * ("findings" in data)
        raise BadInput(f"{path} is not the report of a Muster job{other}")
    if only_job:
        data = {"schema": data["schema"], "job": data["job"], "attempts": [], "findings": []}
    try:
        report = from_json(data, Report())
        _check(report, data)
    except ValueError as error:
        raise BadInput(f"{path} is a damaged report: {str(error)[:300]}") from error
    return report


def _check(report: Report, data: dict[str, Any]) -> None:
    """What the views of a report rely on."""
    if report.schema < 1:
        raise ValueError(f"schema should be 1 or more, not {report.schema}")
    for key in ("id", "state"):
        if not (data["job"] or {}).get(key):
            raise ValueError(f"job.{key} is missing")
    for place, attempt in enumerate(report.attempts):
        if not attempt.nodes:
            raise ValueError(f"attempts[{place}] has no node")
    for node in (node for attempt in (*report.attempts, report.plan) for node in attempt.nodes):
        if len(node.machine.gpus) > MAX_GPUS:
            raise ValueError(f"a node has {len(node.machine.gpus)} GPUs")


def _bytes_of(path: Path) -> bytes:
    try:
        raw = read_whole(path, MAX_BYTES)
    except FileError as error:
        raise BadInput(str(error)) from error
    if raw.startswith((b"\x1f\x8b", b"PK\x03\x04")):
        raise BadInput(f"{path} is compressed; unpack it first")
    return raw


def _parse(path: Path, content: str) -> Any:
    start = content.lstrip()[:200].lower()
    if not start:
        raise BadInput(f"{path} is empty")
    if start.startswith(("<!doctype html", "<html")):
        raise BadInput(
            f"{path} is a web page, for a browser. Muster reads the JSON form of a report, "
            "which `muster report JOB -o FILE.json` writes."
        )
    # As pasted from a chat or an issue.
    if fenced := re.fullmatch(r"```\w*\s(.*)```", content.strip(), re.DOTALL):
        content = fenced[1]
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        # Tools that sort keys put "attempts" first and "schema" last.
        if not (start.startswith("{") and re.search(r'"(schema|attempts|job)"|^\{[^:]*$', start)):
            first = content.lstrip()[:30].splitlines()[0]
            begins = f": it begins with {first!r}" if first.isprintable() else ""
            raise BadInput(f"{path} is not a JSON report{begins}") from error
        where = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise BadInput(
            f"{path} is cut short or damaged{where}. Copy it again, or write it anew with "
            "`muster report JOB -o FILE.json`."
        ) from error
