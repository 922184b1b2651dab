"""Tables of untrusted text for a screen that is redrawn: one line to a row, cut to fit."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len, set_cell_size
from rich.style import Style

from muster_analysis.report.terminal.table import Cell
from muster_analysis.report.view import View
from muster_proto.util.text import one_line

GAP = "  "
# Other columns of text shrink, though not below the first, so that the last has the second.
NARROWEST, LAST_COLUMN = 8, 24


@dataclass(frozen=True)
class Row:
    cells: Sequence[Cell]
    # Lines of their own below it.
    remarks: Sequence[Cell] = ()
    selected: bool = False


def cut_line(cell: Cell, view: View, indent: str = "") -> str:
    words, look = _parts(cell)
    return indent + _styled(_cut(words, view.columns - len(indent)), look)


def cut_table(headings: Sequence[str], rows: Sequence[Row], view: View) -> list[str]:
    """A heading that begins with ">" is of numbers. An empty column is left out."""
    cells = [[_parts(cell) for cell in row.cells] for row in rows]
    widths = {
        place: max(len(heading.lstrip(">")), *(cell_len(row[place][0]) for row in cells))
        for place, heading in enumerate(headings)
        if any(row[place][0] for row in cells)
    }
    if not widths:
        return []
    *others, last = widths
    # The first column names the row, and is cut last.
    texts = [place for place in others[1:] if not headings[place].startswith(">")]
    room = view.columns - len(GAP) * len(others)
    for places, wanted in ((texts, min(widths[last], LAST_COLUMN)), (others[:1], NARROWEST)):
        while places and sum(widths[place] for place in others) + wanted > room:
            if widths[widest := max(places, key=widths.__getitem__)] <= NARROWEST:
                break
            widths[widest] = min(widths[widest] - 1, room)
    widths[last] = min(widths[last], max(room - sum(widths[place] for place in others), 1))

    def line(parts: Sequence[tuple[str, str]], selected: bool = False) -> str:
        fitted = []
        for place, width in widths.items():
            words = _cut(parts[place][0], width)
            padding = " " * (width - cell_len(words))
            words = words if selected else _styled(words, parts[place][1])
            fitted.append(padding + words if headings[place].startswith(">") else words + padding)
        return _styled(GAP.join(fitted), "reverse") if selected else GAP.join(fitted).rstrip()

    lines = [line([(heading.lstrip(">"), "bold") for heading in headings])]
    for row, parts in zip(rows, cells, strict=True):
        lines += [line(parts, row.selected), *(cut_line(each, view, GAP) for each in row.remarks)]
    return lines


def _parts(cell: Cell) -> tuple[str, str]:
    words, look = (cell, "") if isinstance(cell, str) else cell
    return one_line(words).replace("\t", " "), look


def _cut(words: str, width: int) -> str:
    return words if cell_len(words) <= width else set_cell_size(words, max(width - 1, 0)) + "…"


def _styled(words: str, look: str) -> str:
    return Style.parse(look).render(words) if look and words else words
