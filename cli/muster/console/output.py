"""Writing to the terminal."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any

import click

from muster_analysis.report.terminal.style import styled
from muster_proto.util.text import printable


def say(message: str) -> None:
    """One of Muster's own messages."""
    tell([f"{styled('muster:', 'cyan')} {printable(message)}"])


def tell(lines: Iterable[str]) -> None:
    # A closed terminal must not stop a job's teardown or its report.
    with contextlib.suppress(OSError):
        show(lines, err=True)


def show(lines: Iterable[str], *, err: bool = False) -> None:
    click.echo("\n".join(lines), err=err, color=False if os.environ.get("NO_COLOR") else None)


def show_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))
