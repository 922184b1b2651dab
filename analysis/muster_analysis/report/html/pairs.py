"""The pair matrix of each node, as a heat map."""

from dataclasses import dataclass

from muster_analysis.planning.health import fault_of
from muster_analysis.report.terminal.machine import link_reading
from muster_proto import hardware_pb2 as hw
from muster_proto.contract_json import word
from muster_proto.job_pb2 import AttemptNode, Report
from muster_proto.links import FAULTY, cell_of, ends
from muster_proto.util import text

# With more GPUs than this, a cell has room only for its colour.
ROOMY_GPUS = 16

_MARKS = {
    hw.LINK_STATE_HUNG: "hung",
    hw.LINK_STATE_CORRUPT: "corrupt",
    hw.LINK_STATE_SLOW: "slow",
    hw.LINK_STATE_NOT_ADVERTISED: "host",
}


@dataclass(frozen=True)
class Cell:
    state: str
    reading: str = ""
    path: str = ""
    # From 0 to 1: the speed against the fastest pair of any node.
    heat: float = 0.0
    chosen: bool = False
    hint: str = ""


@dataclass(frozen=True)
class Row:
    gpu: int
    chosen: bool
    cells: list[Cell]


@dataclass(frozen=True)
class Matrix:
    node: AttemptNode
    rows: list[Row]
    # What is wrong with single GPUs.
    remarks: list[str]
    faulty: bool

    @property
    def dense(self) -> bool:
        return len(self.rows) > ROOMY_GPUS

    @property
    def states(self) -> set[str]:
        """Those that the legend must explain."""
        states = {cell.state for row in self.rows for cell in row.cells}
        return states | {"chosen" for row in self.rows if row.chosen}


def matrices(report: Report) -> list[Matrix]:
    """The newest view of each node, with the GPUs that the job last ran on. Faulty ones first."""
    last = report.attempts[-1] if report.attempts else report.plan
    chosen = {node.name: set(node.gpus) for node in last.nodes}
    nodes = {n.name: n for n in (*last.nodes, *report.plan.nodes) if n.machine.links}.values()
    fastest = max((k.direct_gbps for node in nodes for k in node.machine.links), default=0.0)
    result = [_matrix(node, chosen.get(node.name, set()), fastest) for node in nodes]
    return sorted(result, key=lambda matrix: not matrix.faulty)


def _matrix(node: AttemptNode, chosen: set[int], fastest: float) -> Matrix:
    links = {frozenset(ends(link)): link for link in node.machine.links}
    indices = [gpu.index for gpu in node.machine.gpus]
    # An outline around every cell would say nothing.
    outlined = chosen if set(indices) - chosen else set()
    rows = [
        Row(
            a,
            a in chosen,
            [_cell(links.get(frozenset((a, b))), fastest, {a, b} <= outlined) for b in indices],
        )
        for a in indices
    ]
    faults = [fault.summary for gpu in node.machine.gpus if (fault := fault_of(gpu))]
    busy = [gpu.index for gpu in node.machine.gpus if gpu.holders]
    remarks = faults + ([f"In use by others: {text.numbered('GPU', busy)}."] if busy else [])
    faulty = bool(faults) or any(link.state in FAULTY for link in links.values())
    return Matrix(node, rows, remarks, faulty)


def _cell(link: hw.Link | None, fastest: float, chosen: bool) -> Cell:
    if link is None:
        return Cell("self")
    state = word(hw.LinkState, link.state)
    facts = [
        f"GPUs {link.pair.a} and {link.pair.b}: {state.replace('-', ' ')}",
        f"{link.direct_gbps:.3g} GB/s direct" if link.HasField("direct_gbps") else "",
        f"{link.host_gbps:.3g} GB/s through the host" if link.HasField("host_gbps") else "",
        link.detail,
    ]
    # The root keeps PCIe pairs apart on a machine where NVLink is twenty times as fast.
    heat = (link.direct_gbps / fastest) ** 0.5 if link.direct_gbps > 0 else 0.0
    return Cell(
        state,
        _MARKS.get(link.state) or link_reading(link),
        cell_of(link) if link.path else "",
        heat,
        chosen,
        "; ".join(filter(None, facts)),
    )
