"""The matrices of `nvidia-smi topo -m` and `nvidia-smi topo -p2p`.

Pasting destroys tabs, columns and even line ends, so none of them is relied on. A label that cells
follow begins a row, labels side by side are a heading, and a row's own X checks its alignment.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from muster_analysis.diagnose.reading import PEER_ACCESS, TOPOLOGY, Reading
from muster_analysis.findings.lines import Text
from muster_proto.links import link_from_cell
from muster_proto.util import text as wording

LANDMARKS = {r"GPU0 X": 4}

_STATUSES = ("OK", "CNS", "GNS", "TNS", "NS", "DR", "U")
_GAP = r"""[\s|,;*`"\ufffd]*"""
# The CPU affinity can be glued to the last cell: NV120-23 is NV12, then cores 0-23.
_NVLINK = r"NV(?:[1-9]\d?(?![\d-])|1[0-8](?=\d)|[1-9])"
_CELL = re.compile(rf"(?:{_NVLINK}|X|PIX|PXB|PHB|NODE|SYS|SOC|{'|'.join(_STATUSES)})(?![a-z])")
_LABEL = re.compile(rf"GPU ?(\d\d?)(?!\d)((?:{_GAP}{_CELL.pattern}){{0,200}}){_GAP}")
_AFFINITY = re.compile(rf"(?:(?:NIC\d+|mlx\w+?){_GAP}){{0,64}}CPU\s*Affinity")
_COMMAND = re.compile(r"topo\s+(?:-p2p|--p2pstatus)\s+([rwnap]+)\b")


@dataclass
class _Table:
    start: int
    heading: list[int]
    rows: dict[int, list[str]] = field(default_factory=dict)
    has_affinity: bool = False


def read_topologies(text: Text, file: str) -> Iterator[Reading]:
    previous = 0
    for table in _tables(text.plain):
        columns = _columns(table)
        rows = {gpu: cells for gpu, cells in table.rows.items() if _aligned(gpu, cells, columns)}
        if table.has_affinity or any("X" in cells for cells in rows.values()):
            commands = _COMMAND.findall(text.plain, previous, table.start)
            previous = table.start
            yield _reading(table, file, columns, rows, commands[-1] if commands else "r")


def _tables(plain: str) -> Iterator[_Table]:
    table = _Table(0, [])
    run, run_end = _Table(0, []), -1
    for label in _LABEL.finditer(plain):
        gpu, cells = int(label[1]), _CELL.findall(label[2])
        if cells:
            if table.rows and gpu <= max(table.rows):
                yield table
                table = _Table(label.start(), [])
            table.rows[gpu] = cells
            continue
        if label.start() != run_end or gpu <= run.heading[-1]:
            run = _Table(label.start(), [])
        run.heading.append(gpu)
        run_end = label.end()
        run.has_affinity = bool(_AFFINITY.match(plain, run_end))
        if run is not table and (len(run.heading) > 1 or run.has_affinity):
            yield table
            table = run
    yield table


def _columns(table: _Table) -> list[int]:
    """The GPU of each column. Without a heading, a column past the last row may be a NIC's."""
    heading = table.heading
    if heading and all(gpu in heading for gpu in table.rows) and heading[0] == 0:
        return heading
    if heading and all(_aligned(gpu, cells, heading) for gpu, cells in table.rows.items()):
        return heading
    of_gpus = [
        column
        for cells in table.rows.values()
        for column, cell in enumerate(cells[:100])
        if cell.startswith("NV") or cell in _STATUSES
    ]
    return list(range(max([*heading, *table.rows, *of_gpus], default=-1) + 1))


def _aligned(gpu: int, cells: list[str], columns: list[int]) -> bool:
    if gpu not in columns:
        return False
    own = columns.index(gpu)
    return cells.index("X") == own if "X" in cells else len(cells) <= own


def _reading(
    table: _Table, file: str, columns: list[int], rows: dict[int, list[str]], capability: str
) -> Reading:
    statuses = any(cell in _STATUSES for cells in rows.values() for cell in cells[: len(columns)])
    reading = Reading(PEER_ACCESS if statuses else TOPOLOGY, file, counted=bool(table.heading))
    for gpu in columns:
        reading.gpu(gpu)
    for gpu, cells in rows.items():
        for other, cell in zip(columns, cells, strict=False):
            if other == gpu:
                continue
            known = reading.link(gpu, other)
            if cell == "OK":
                reading.advertise(gpu, other, True)
            elif cell in _STATUSES:
                # A pair without NVLink (n), atomics (a) or PCIe P2P (p) may still have P2P.
                if cell != "U" and capability[0] in "rw":
                    reading.advertise(gpu, other, False)
            elif not known.path and (link := link_from_cell(gpu, other, cell)):
                known.CopyFrom(link)
    if not table.heading:
        reading.gaps.append("has no heading, so there may be more GPUs")
    # The matrix is symmetric, so one missing row loses nothing.
    if unread := [pair for pair in reading.pairs() if pair not in reading.links]:
        gpus = wording.numbered("GPU", (gpu for pair in unread for gpu in pair))
        reading.gaps.append(f"lacks {wording.counted(len(unread), 'pair')} among {gpus}")
    return reading
