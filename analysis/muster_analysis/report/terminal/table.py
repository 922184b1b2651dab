"""Tables of untrusted text."""

import itertools
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from muster_analysis.report.terminal.style import styled
from muster_proto.util.text import printable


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
