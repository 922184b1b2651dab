import asyncio
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from muster import history
from muster.errors import BadInput
from muster.flags import JobCommand, job_flags, options_from
from muster.foreground import signals_to
from muster.job_spec import build_spec
from muster.local import hardware_for, local_cluster, scratch_folder
from muster.options import JobOptions, parse_range
from muster.render.progress import Progress
from muster.render.report import headline, next_plan_lines
from muster.render.terminal import say, show, show_json, tell
from muster.report_file import check_destination, save_report
from muster_proto import job_pb2, specs
from muster_proto.contract_json import to_json
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.node_pb2 import Placement
from muster_worker.hardware import Hardware
from muster_worker.launching import placement_env


@click.command(
    cls=JobCommand,
    epilog="Every other torchrun option is accepted too, with dashes or underscores. "
    "TIME is 90, 90s, 2h, 1:30:00, 1-12:00:00 or off.",
)
@job_flags(JobOptions)
@click.option(
    "--report",
    "report_path",
    type=Path,
    metavar="FILE",
    help="Write the report, as .json or .html.",
)
@click.option("--dry-run", is_flag=True, help="Print the plan and the torchrun command, and stop.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run, print the report as JSON.")
@click.option("--simulate", type=Path, metavar="FILE", help="Use the GPUs of a machine file.")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="SCRIPT [ARGS]...")
def run(
    command: tuple[str, ...],
    report_path: Path | None,
    dry_run: bool,
    as_json: bool,
    simulate: Path | None,
    **flags: Any,
) -> None:
    """Check the GPUs, launch SCRIPT on them with torchrun, and watch it."""
    options = options_from(JobOptions, flags)
    if parse_range(options.nnodes)[0] > 1:
        raise BadInput("`muster run` uses one node; for several, use `muster submit` on a cluster")
    if not command:
        raise BadInput("name a script to run, as in `muster run --gpus 2 train.py`")
    if as_json and not dry_run:
        raise BadInput("standard output is the script's; use --report FILE.json for a run's JSON")
    if report_path:
        check_destination(report_path)
    hardware = hardware_for(simulate)
    spec = build_spec(options, command)
    spec.purpose = job_pb2.PURPOSE_DRY_RUN if dry_run else job_pb2.PURPOSE_RUN

    with scratch_folder() as scratch:
        kept = None if dry_run else _keep_run()
        report = asyncio.run(_run(spec, hardware, scratch, kept))
    if report_path:
        save_report(report, report_path)
    if as_json:
        show_json(to_json(report))
    elif not dry_run:
        _say_end(report, kept)
    elif report.attempts:
        node = report.attempts[0].nodes[0]
        env = placement_env(Placement(gpus=node.gpus, env=node.env))
        show([shlex.join([*(f"{name}={value}" for name, value in env.items()), *node.command])])
    sys.exit(specs.exit_code(report.job))


def _keep_run() -> history.Run | None:
    try:
        return history.create()
    except OSError as error:
        say(f"this run will not be kept: {error.filename}: {error.strerror}")
        return None


async def _run(
    spec: JobSpec, hardware: Hardware, scratch: Path, kept: history.Run | None
) -> Report:
    progress = Progress()
    saved = True

    def on_report(report: Report) -> None:
        nonlocal saved
        try:
            if kept:
                kept.save(report, cluster.socket_path)
        except OSError as error:
            if saved:
                say(f"cannot save this run's report: {error.strerror}")
            saved = False
        progress.update(report)

    job_id, logs = (kept.id, kept.folder) if kept else ("r0", scratch)
    async with local_cluster(job_id, hardware, scratch, logs) as cluster:
        await cluster.submit(spec)
        with signals_to(cluster, job_id):
            return await cluster.follow(job_id, on_report)


def _say_end(report: Report, kept: history.Run | None) -> None:
    if lines := list(next_plan_lines(report)):
        tell(lines)
    troubled = report.job.state in (job_pb2.JOB_STATE_FAILED, job_pb2.JOB_STATE_HUNG)
    say(headline(report) + (f"; `muster report {kept.id}` has more" if kept and troubled else ""))
