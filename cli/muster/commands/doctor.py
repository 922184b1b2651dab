import asyncio
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from muster.console.output import say, show, show_json, tell, view
from muster.console.progress import ActivityLine
from muster.errors import FOUND_ERROR, BadInput
from muster.runtime.hosting import hardware_for, run_settings
from muster.runtime.single_node import run_alone
from muster.runtime.this_node import this_node, with_granted_gpus
from muster.spec.flags import options_from
from muster.spec.job_spec import build_spec
from muster.spec.options import JobOptions
from muster_analysis.findings import ERROR
from muster_analysis.planning import health
from muster_analysis.report import isolation
from muster_analysis.report.checkup import checkup_json
from muster_analysis.report.terminal.findings import findings_lines
from muster_analysis.report.terminal.machine import gpu_lines, host_lines, matrix_lines, plan_lines
from muster_analysis.report.terminal.style import styled
from muster_proto import job_pb2, specs
from muster_proto.contract_json import to_json
from muster_proto.job_pb2 import Report
from muster_proto.node_pb2 import Placement
from muster_proto.specs import placement_env
from muster_worker.preflight import survey


@click.command()
@click.option("--gpus", metavar="N", help="Plan for N, MIN:MAX or all. Default: every usable GPU.")
@click.option("--quick", is_flag=True, help="Only the inventory, and what earlier probes found.")
@click.option("--retest", is_flag=True, help="Forget every earlier result, and probe again.")
@click.option(
    "--export", is_flag=True, help="Print the plan as shell exports, for your own launcher."
)
@click.option("--reason", is_flag=True, help="Print only the fault to drain the node for, if any.")
@click.option("--share-gpus", is_flag=True, help="Let the plan use GPUs that others are using.")
@click.option("--python", metavar="PATH", help="The interpreter whose torch does the probing.")
@click.option("--simulate", type=Path, metavar="FILE", help="Use the GPUs of a machine file.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def doctor(
    gpus: str | None,
    quick: bool,
    retest: bool,
    export: bool,
    reason: bool,
    share_gpus: bool,
    python: str | None,
    simulate: Path | None,
    as_json: bool,
) -> None:
    """Check this machine's GPUs and their links, and show what a job would get."""
    if export + reason + as_json > 1:
        raise BadInput("--export, --reason and --json cannot be used together")
    if quick and retest:
        raise BadInput("--quick probes nothing, so it cannot --retest")
    # "auto" gives each usable GPU a rank, and keeps PET_* variables out of it.
    flags = {"gpus": gpus, "python": python, "share_gpus": share_gpus, "no_preflight": quick}
    options = options_from(
        JobOptions, flags | {"nproc_per_node": "auto", "nnodes": "1", "node_rank": "0"}
    )
    here = this_node()
    hardware = hardware_for(simulate, here.twin)
    spec = build_spec(options, (), needs_torch=not quick, note=say)
    spec.purpose, spec.retest, spec.rank_per_cpu = job_pb2.PURPOSE_DOCTOR, retest, False
    here = with_granted_gpus(here, hardware, spec)
    with run_settings(here, hardware) as settings:
        report = asyncio.run(run_alone(spec, settings, _Activities()))
    if report.job.state == job_pb2.JOB_STATE_CANCELLED:
        sys.exit(specs.exit_code(report.job))

    node = report.plan.nodes[0]
    if (service := survey.service_isolation(hardware.identity)) is not None:
        node.machine.isolation.CopyFrom(service)
    planned = report.job.state == job_pb2.JOB_STATE_SUCCEEDED
    if reason:
        if fault := health.reason_to_drain(report):
            mark = " (simulated)" if report.job.simulated else ""
            show([styled(" ".join(f"{fault.code}{mark}: {fault.summary}".split()))])
        sys.exit(FOUND_ERROR if fault else 0)
    if export:
        tell(_lines(report, planned))
        if planned:
            env = placement_env(Placement(gpus=node.gpus, env=node.env))
            marker = ["# simulated"] if report.job.simulated else []
            show([f"export {name}={shlex.quote(value)}" for name, value in env.items()] + marker)
        sys.exit(0 if planned else FOUND_ERROR)
    if as_json:
        plan = {"gpus": list(node.gpus), "env": dict(node.env), "reason": node.reason}
        show_json(
            checkup_json(report.findings, node.machine)
            | {
                "simulated": report.job.simulated,
                "plan": plan if planned else None,
                "rehearsals": [to_json(result) for result in report.plan.rehearsals],
            }
        )
    else:
        show(_lines(report, planned))
    sys.exit(FOUND_ERROR if any(found.severity == ERROR for found in report.findings) else 0)


class _Activities:
    job_id = "doctor"
    folder: Path | None = None

    def __init__(self) -> None:
        self._line = ActivityLine(every_pair=True)

    def keep(self, attempt: int, chunk: object) -> None:
        pass  # it launches nothing

    def hear(self, report: Report, socket_path: str) -> None:
        self._line.show(report.job)


def _lines(report: Report, planned: bool) -> Iterator[str]:
    node = report.plan.nodes[0]
    sections = [
        [*host_lines(node.name, node.machine), *gpu_lines(node.machine)],
        list(matrix_lines(node.machine)),
        [styled(f"For the queue's jobs here, {isolation.in_full(node.machine.isolation)}.")]
        if node.machine.HasField("isolation")
        else [],
        list(findings_lines(report.findings, view(), full=True))
        or [styled("No fault found.", "green")],
        list(plan_lines(report.plan)) if planned else [styled("No plan works.", "red")],
    ]
    yield "\n\n".join("\n".join(section) for section in sections if section)
