"""The one renderer of findings."""

import textwrap
from collections.abc import Iterable, Iterator

from muster_analysis.findings.frames import is_library
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.view import View
from muster_proto import finding_pb2
from muster_proto.contract_json import word
from muster_proto.finding_pb2 import Finding, Frame, Stack
from muster_proto.util import text

COLOURS = {
    finding_pb2.SEVERITY_ERROR: "red",
    finding_pb2.SEVERITY_WARNING: "yellow",
    finding_pb2.SEVERITY_NOTE: "blue",
}
BRIEF_EVIDENCE_LINES = 14
BRIEF_FRAMES = 4
BRIEF_STACKS = 6

_WRAPPERS = ("wrapper", "_wrapped_call_impl", "_call_impl", "decorate_context")


def finding_lines(found: Finding, view: View, *, full: bool = False) -> Iterator[str]:
    """A finding in a few lines; `full` leaves out no frame and no evidence."""
    colour = COLOURS.get(found.severity)
    label = f"{word(finding_pb2.Severity, found.severity)}[{found.code}]"
    node = f"{found.node}: " if found.node and found.node not in found.summary else ""
    first, *rest = _wrap(f"{label} {node}{found.summary}", view)
    yield styled(label, colour, bold=True) + styled(first[len(label) :])
    yield from map(styled, rest)
    if found.severity == finding_pb2.SEVERITY_NOTE and not full:
        return
    stacks = found.stacks if full else found.stacks[:BRIEF_STACKS]
    for stack in stacks:
        yield from stack_lines(stack, view, full=full)
    if hidden := len(found.stacks) - len(stacks):
        yield styled(f"  and {text.counted(hidden, 'more stack')}", dim=True)
    if not found.stacks:
        for site in found.sites:
            yield styled(f"  rank {site.rank} at {view.short_path(site.file)}:{site.line}")
    evidence = [line for entry in found.evidence for line in entry.rstrip("\n").split("\n")]
    if not full and len(evidence) > BRIEF_EVIDENCE_LINES:
        evidence = [evidence[0], "...", *evidence[2 - BRIEF_EVIDENCE_LINES :]]
    for line in evidence:
        yield styled(f"  | {line}", dim=True)
    for line in _wrap(f"remedy: {found.remedy}", view, indent="  "):
        yield styled(line, "green")


def findings_lines(findings: Iterable[Finding], view: View, *, full: bool = False) -> Iterator[str]:
    for found in findings:
        yield from finding_lines(found, view, full=full)


def stack_lines(stack: Stack, view: View, *, full: bool = False) -> Iterator[str]:
    """Innermost frame first. In brief, only the user's frames and the call that they made."""
    yield styled(f"  {text.numbered('rank', stack.ranks)}: {stack.label}", bold=True)
    frames = list(reversed(stack.frames))
    if not full:
        own = [place for place, frame in enumerate(frames) if not is_library(frame.file)]
        inner = reversed(range(own[0] if own else 0))
        called = [place for place in inner if frames[place].function not in _WRAPPERS][:1]
        frames = [frames[place] for place in called + own][:BRIEF_FRAMES] or frames[:BRIEF_FRAMES]
    for frame in frames:
        yield styled(f"    {describe_frame(frame, view)}", dim=is_library(frame.file))


def describe_frame(frame: Frame, view: View) -> str:
    return f"{view.short_path(frame.file)}:{frame.line} in {frame.function}"


def _wrap(line: str, view: View, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text.printable(line),
        max(view.columns, 40),
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
