"""Tables of untrusted text."""

import itertools
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from muster.render.terminal import styled
from muster_proto.text import printable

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


def column_lines(*tables: tuple[Sequence[str], Sequence[Sequence[str]]]) -> Iterator[str]:
    """Tables whose columns line up, each as its headings and rows. Long cells wrap, uncut."""
    filled = [[headings, *rows] for headings, rows in tables if rows]
    if not filled:
        return
    first, *others = (max(map(len, cells)) for cells in zip(*itertools.chain(*filled), strict=True))
    first = min(first, 40)
    room = max((shutil.get_terminal_size((100, 24)).columns - first) // len(others) - 3, 12)
    widths = [first, *(min(width, room) for width in others)]
    for rows in filled:
        yield ""
        for place, row in enumerate(rows):
            cells = map(textwrap.wrap, map(printable, row), widths)
            for pieces in itertools.zip_longest(*cells, fillvalue=""):
                yield styled("   ".join(map(str.ljust, pieces, widths)).rstrip(), bold=not place)
