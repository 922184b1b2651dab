"""Tables of untrusted text."""

import io
from collections.abc import Iterable, Iterator, Sequence

from muster_proto.util.text import one_line

# The text, or the text and its colour.
Cell = str | tuple[str, str]
UNWRAPPED = 400


def heading(*names: str) -> list[Cell]:
    return [(name, "bold") for name in names]


def table_lines(rows: Iterable[Sequence[Cell]], columns: int = UNWRAPPED) -> Iterator[str]:
    """Cells that do not fit are wrapped, and never cut."""
    # On demand, since most commands print no table.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    for row in rows:
        cells = ((cell, "") if isinstance(cell, str) else cell for cell in row)
        table.add_row(*(Text.assemble((_shown(t), look), overflow="fold") for t, look in cells))
    console = Console(file=io.StringIO(), width=columns, height=1, _environ={})
    for line in console.render_lines(table, pad=False):
        yield "".join(style.render(text) if style else text for text, style, _ in line).rstrip()


def _shown(cell: str) -> str:
    """rich widens a tab after it has measured the column, so the rest would get its own row."""
    return one_line(cell).replace("\t", "\\t")
