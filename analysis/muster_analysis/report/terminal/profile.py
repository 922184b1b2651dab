"""A profile on one screen."""

import textwrap
from collections.abc import Container, Iterator, Sequence

from muster_analysis.report import profile as words
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import heading, table_lines
from muster_analysis.report.view import View
from muster_proto.finding_pb2 import Finding
from muster_proto.profile_pb2 import LineShare, Profile
from muster_proto.util import quantities, text

BRIEF_LINES, BRIEF_ROWS = 6, 4
BRIEF_SHARE = 0.02
WIDEST_PLACE = 22


def profile_lines(
    profile: Profile, view: View, *, full: bool = False, shown: Container[str] = ()
) -> Iterator[str]:
    """`shown` has the codes of findings that the reader has seen already."""
    yield styled(f"profile: {words.extent(profile)}", bold=True)
    lines = [line for line in profile.overall if full or line.share >= BRIEF_SHARE]
    yield from _line_rows(profile, lines if full else lines[:BRIEF_LINES], view)
    rows = None if full else BRIEF_ROWS
    if compared := list(words.differences(profile))[:rows]:
        yield from ("", *map(styled, compared))
    yield ""
    operators = [words.operator_rows(profile, on_gpu=on_gpu) for on_gpu in (True, False)]
    yield from (_in_one_line(table, view) for table in operators if table and not full)
    for table in (*operators * full, words.gpu_rows(profile), words.memory_rows(profile)):
        if table:
            body = [[f"  {who}", *rest] for who, *rest in table[1:][:rows]]
            yield from table_lines([heading(*table[0]), *body], view.columns)
            if hidden := len(table) - 1 - len(body):
                yield styled(f"  and {hidden} more, which `muster report` lists", dim=True)
    if not profile.steps:
        yield styled("If it should be taking steps, see `muster stacks`.", dim=True)
    for omission in profile.omissions:
        wrapped = textwrap.wrap(f"left out: {omission}", view.columns, subsequent_indent="  ")
        yield from (styled(line, dim=True) for line in wrapped)
    for number, found in enumerate(f for f in profile.findings if f.code not in shown):
        yield from [""] * (number == 0)
        brief = Finding()
        brief.CopyFrom(found)
        brief.ClearField("sites")  # its sentence names the line
        yield from finding_lines(brief, view, full=full)


def _line_rows(profile: Profile, lines: Sequence[LineShare], view: View) -> Iterator[str]:
    places = [_place(line.file, line.line, view) for line in lines]
    amounts = [words.per_step(profile, line.share) for line in lines]
    widths = max(map(len, amounts), default=0), max(map(len, places), default=0)
    for number, (line, amount, place) in enumerate(zip(lines, amounts, places, strict=True)):
        start = (
            f"{quantities.percent(line.share):>5}  {amount:>{widths[0]}}  {place:<{widths[1]}}  "
        )
        remarks = words.remarks(profile, line)
        remarks = f"  ({_cut(remarks, 24)})" if remarks else ""
        room = max(view.columns - len(start) - len(remarks), 12)
        code = _cut(text.one_line(line.source or f"in {line.function}"), room)
        yield styled(start, bold=number == 0) + styled(code) + styled(remarks, "cyan")
        # A helper's line says little until one knows who called it.
        if number == 0 and line.HasField("caller") and line.caller.function != "<module>":
            caller = _place(line.caller.file, line.caller.line, view)
            via = f"{'':{widths[0] + 9}}in {line.function}, called from {caller}"
            yield styled(_cut(via, view.columns), dim=True)


def _in_one_line(table: Sequence[Sequence[str]], view: View) -> str:
    """As many of the operators as fit."""
    (title, *_), *rows = table
    line = ""
    for name, share, _ in rows:
        more = f"{', ' * bool(line)}{_cut(name.removeprefix('aten::'), 36)} {share}"
        if 11 + len(line + more) > view.columns:
            break
        line += more
    return styled(f"{title:<11}", bold=True) + styled(line)


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width else line[: width - 1] + "…"


def _place(file: str, line: int, view: View) -> str:
    """With as many of its folders as fit."""
    place = text.one_line(f"{view.short_path(file)}:{line}")
    while len(place) > WIDEST_PLACE and "/" in place:
        place = place.partition("/")[2]
    return place
