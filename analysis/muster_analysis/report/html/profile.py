"""A profile's tables, and the boxes of its flame graph."""

from collections.abc import Iterator
from dataclasses import dataclass

from muster_analysis.findings.frames import at_frame, is_library
from muster_analysis.profiling.blame import LOADER_WORKERS, SLOWER_RANKS
from muster_analysis.report import profile as words
from muster_analysis.report.view import View
from muster_proto.profile_pb2 import Profile
from muster_proto.util import quantities

MAX_DEPTH = 60


@dataclass(frozen=True)
class Box:
    # "own", "library", "data" or "peers".
    kind: str
    # Shares of the width.
    start: float
    length: float
    label: str
    hint: str


def section(profile: Profile, view: View) -> dict[str, object]:
    lines = [
        {
            "share": line.share,
            "amount": f"{quantities.percent(line.share)}, {words.per_step(profile, line.share)}",
            "place": f"{view.short_path(line.file)}:{line.line}",
            "code": line.source or f"in {line.function}",
            "remarks": words.remarks(profile, line),
            "kind": "data" if line.in_loader else "compute",
        }
        for line in profile.overall
    ]
    tables = (
        words.gpu_rows(profile),
        words.operator_rows(profile, on_gpu=True),
        words.operator_rows(profile, on_gpu=False),
        words.memory_rows(profile),
    )
    return {
        "extent": f"{words.extent(profile)}, at {view.local_time(profile.taken_at):%H:%M:%S}",
        "lines": lines,
        "differences": list(words.differences(profile)),
        "flame": list(_rows(profile, view)),
        "tables": [table for table in tables if table],
        "omissions": profile.omissions,
    }


def _rows(profile: Profile, view: View) -> Iterator[list[Box]]:
    """Outermost first. Each box lies under the one that called it."""
    rows: list[list[Box]] = []
    # For each depth down to the latest box: where the next begins, and whether it is a loader's.
    open_rows = [(0.0, False)]
    for box in profile.flame:
        if not 0 <= box.depth < min(len(open_rows), MAX_DEPTH):
            continue
        frame, (start, in_loader) = box.frame, open_rows[box.depth]
        loads = in_loader or frame.file == LOADER_WORKERS.file
        open_rows[box.depth :] = [(start + box.share, in_loader), (start, loads)]
        own = not is_library(frame.file)
        kind = ("data" if loads else "own") if own else "library"
        kind = "peers" if frame.file == SLOWER_RANKS.file else kind
        label = at_frame(frame).removeprefix(" at ") if own else frame.function
        place = f"{view.short_path(frame.file)}{f':{frame.line}' * own}"
        hint = f"{quantities.percent(box.share)}: {frame.function}"
        hint += "" if frame.file.startswith("<") else f", {place}"
        rows += [[]] * (box.depth == len(rows))
        rows[box.depth].append(Box(kind, start, box.share, label, hint))
    yield from rows
