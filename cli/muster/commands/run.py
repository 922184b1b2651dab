import asyncio
import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

import click

from muster.console.output import say
from muster.errors import BadInput
from muster.head_start import HEAD_START
from muster.runs.history import Recipe
from muster.runs.recording import Recording
from muster.runs.report_file import check_destination
from muster.runtime.hosting import hardware_for, run_settings
from muster.runtime.roles import NodeRole, Start
from muster.runtime.single_node import run_alone
from muster.runtime.this_node import Ticket, role_of, this_node, with_granted_gpus
from muster.spec.flags import ARGUMENTS, JobCommand, given_in, job_flags, options_from
from muster.spec.job_spec import build_spec
from muster.spec.notify import add_recipients, hide_from_process_list
from muster.spec.options import RunOptions
from muster_proto import job_pb2, specs
from muster_proto.rpc import meeting


@click.command(
    cls=JobCommand,
    epilog="Every other torchrun option is accepted too, with dashes or underscores. "
    "TIME is 90, 90s, 2h, 1:30:00, 1-12:00:00 or off.",
)
@job_flags(RunOptions)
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
@click.pass_context
def run(
    context: click.Context,
    /,
    command: tuple[str, ...],
    report_path: Path | None,
    dry_run: bool,
    as_json: bool,
    simulate: Path | None,
    **flags: Any,
) -> None:
    """Check the GPUs, launch SCRIPT on them with torchrun, and watch it."""
    hide_from_process_list(flags["notify"])
    options = options_from(RunOptions, flags)
    if not command:
        raise BadInput("name a script to run, as in `muster run --gpus 2 train.py`")
    if as_json and not dry_run:
        raise BadInput("standard output is the script's; use --report FILE.json for a run's JSON")
    ticket: Ticket | None = context.obj
    arguments, parent = context.meta[ARGUMENTS], ticket.parent if ticket else None
    secret = os.environ.pop(meeting.SECRET, "").strip()  # the ranks have no use for it
    node = this_node(ticket)
    role, options = role_of(options, arguments, node, ticket)
    node_run, started = None, context.meta.get(HEAD_START)
    if role and started:
        started.close()
    if isinstance(role, NodeRole):
        from muster.runtime.multinode.running import NodeRun

        node_run = NodeRun(role, node, secret, parent)
    try:
        if ticket and ticket.problem:
            raise BadInput(ticket.problem)
        if report_path and not (node_run and node_run.role.rank):
            check_destination(report_path)
        hardware = hardware_for(simulate, node.twin)
        spec = build_spec(options, command, note=say)
        if options.notify or not ticket:
            add_recipients(spec, options.notify)
        if not isinstance(role, Start):
            node = with_granted_gpus(node, hardware, spec)
    except BadInput as error:
        if node_run:
            node_run.tell_of(error.message)
        raise BadInput(f"{node.name}: {error.message}" if ticket else error.message) from error
    spec.purpose = job_pb2.PURPOSE_DRY_RUN if dry_run else job_pb2.PURPOSE_RUN
    # A URL is a secret, which no history holds.
    typed = given_in(flags | {"simulate": simulate and str(simulate), "notify": None})
    recipe = Recipe(os.fsdecode(spec.workdir), typed, list(command))
    record = functools.partial(
        Recording, report_path, dry_run=dry_run, as_json=as_json, recipe=recipe
    )

    if isinstance(role, Start):
        from muster.runtime.multinode.starting import start_nodes

        if spec.notify_is_default:  # node 0 may have another home
            arguments = [*(f"--notify={url}" for url in spec.notify), *arguments]
        sys.exit(start_nodes(role, options, arguments, node.allocation, secret))
    if node_run:
        node_run = dataclasses.replace(node_run, node=node)
        sys.exit(node_run.run(options, spec, functools.partial(hardware_for, simulate), record))
    with run_settings(node, hardware, started) as settings:
        recording = record()
        report = asyncio.run(run_alone(spec, settings, recording, parent))
    recording.conclude(report)
    sys.exit(specs.exit_code(report.job))
