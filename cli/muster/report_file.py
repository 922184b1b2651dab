"""Reports on disk."""

import json
import os
from pathlib import Path

from muster.errors import BadInput
from muster.render.terminal import say
from muster_proto.contract_json import SCHEMA, from_json, to_json
from muster_proto.job_pb2 import Report

MAX_BYTES = 256 << 20


def check_destination(path: Path) -> None:
    """Before the job starts, so that a night's run does not end with nowhere to write."""
    if path.suffix.lower() not in (".json", ".html"):
        raise BadInput(f"the report's name must end in .json or .html, not {path.name}")
    if not path.parent.is_dir():
        raise BadInput(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"cannot write {path}")


def write_report(report: Report, path: Path) -> None:
    """Whole or not at all. Raises OSError."""
    if path.suffix.lower() == ".html":
        from muster.render.page import page

        content = page(report)
    else:
        content = json.dumps(to_json(report), indent=2) + "\n"
    path = path.resolve()
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_text(content, encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def save_report(report: Report, path: Path) -> None:
    """At a job's end, whose exit code a failure here must not hide."""
    try:
        write_report(report, path)
    except OSError as error:
        say(f"cannot write {path}: {error.strerror}")


def read_report(path: Path) -> Report:
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        cut = b'"schema"' in raw[:200]
        raise BadInput(
            f"{path} is {'cut short or damaged' if cut else 'not a JSON report'}"
        ) from error
    if not isinstance(data, dict) or not isinstance(data.get("schema"), int) or "job" not in data:
        raise BadInput(f"{path} is not the report of a Muster job")
    if data["schema"] > SCHEMA:
        raise BadInput(
            f"{path} has schema {data['schema']}, from a newer Muster; this one reads {SCHEMA}"
        )
    try:
        return from_json(data, Report())
    except ValueError as error:
        raise BadInput(f"{path} is a damaged report: {error}") from error
