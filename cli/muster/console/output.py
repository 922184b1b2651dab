"""Writing to the terminal."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click

from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import UNWRAPPED, Cell, heading, table_lines
from muster_analysis.report.view import View
from muster_proto.util.text import one_line


def view() -> View:
    """This terminal and this moment, for whatever renders a report."""
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    columns = shutil.get_terminal_size((100, 24)).columns
    return View(time.time(), columns, folder, datetime.fromtimestamp)


def say(message: str) -> None:
    """One of Muster's own messages."""
    tell([f"{styled('muster:', 'cyan')} {one_line(message)}"])


def tell(lines: Iterable[str]) -> None:
    show(lines, err=True)


def show(lines: Iterable[str], *, err: bool = False) -> None:
    click.echo("\n".join(lines), err=err, color=False if os.environ.get("NO_COLOR") else None)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    columns = view().columns if sys.stdout.isatty() else UNWRAPPED
    show(table_lines([heading(*headings), *rows], columns))


def show_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))
