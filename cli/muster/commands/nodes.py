import collections

import click

from muster.client import Client
from muster.console.output import say, show, show_json, show_table, view
from muster_analysis.report import isolation
from muster_analysis.report.terminal.findings import findings_lines
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import Cell
from muster_proto import finding_pb2
from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.service_pb2 import NodeInfo
from muster_proto.util import text

_COLOURS = {"idle": "green", "busy": "cyan", "drained": "yellow", "unfit": "red", "down": "red"}


@click.command()
@click.option("-v", "--verbose", is_flag=True, help="Show each node's isolation and findings.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def nodes(verbose: bool, as_json: bool) -> None:
    """List the cluster's nodes."""
    found = Client().nodes()
    if as_json:
        show_json({"schema": SCHEMA, "nodes": [to_json(node) for node in found]})
    elif not found:
        say("no node has joined yet")
    else:
        show_table(("NODE", "STATE", "GPUS", "FREE", "JOBS", "ENFORCED", "NOTES"), map(_row, found))
        for node in found if verbose else ():
            show(["", styled(f"{node.name}: {isolation.in_full(node.machine.isolation)}")])
            for each in node.findings:
                each.node = node.name
            if node.findings:
                show(["", *findings_lines(node.findings, view(), full=True)])


def _row(node: NodeInfo) -> list[Cell]:
    models = collections.Counter(gpu.model or "unknown" for gpu in node.machine.gpus)
    gpus = ", ".join(f"{count} {model}" for model, count in models.items()) or "none"
    out_of_use = [
        f"GPU {gpu.index}: {gpu.quarantine}" for gpu in node.machine.gpus if gpu.quarantine
    ]
    codes = {f.code for f in node.findings if f.severity != finding_pb2.SEVERITY_NOTE} - {
        "gpu-quarantined"
    }
    return [
        node.name,
        (node.state, _COLOURS.get(node.state, "")),
        gpus + (" (simulated)" if node.machine.simulated else ""),
        text.spans(node.free_gpus),
        ", ".join(node.jobs),
        isolation.enforced(node.machine.isolation),
        "; ".join(filter(None, [node.reason, *out_of_use, ", ".join(sorted(codes))])),
    ]
