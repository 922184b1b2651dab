"""Printing tables of untrusted text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from muster_proto.util.text import printable

# The text, or the text and its colour.
Cell = str | tuple[str, str]


def show_table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        cells = (cell if isinstance(cell, tuple) else (cell, "") for cell in row)
        table.add_row(*(Text(" ".join(printable(text).split()), colour) for text, colour in cells))
    console = Console()
    console.width = console.width if console.is_terminal else 400
    console.print(table)
