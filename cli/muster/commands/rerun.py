import os
from pathlib import Path
from typing import Any

import click

from muster.commands.submit import deliver, delivery_flags
from muster.console.output import say
from muster.errors import BadInput
from muster.runs import history, lookup
from muster.spec.flags import JobCommand, given_in, job_flags
from muster.spec.notify import hide_from_process_list
from muster.spec.options import QueueOptions, RunOptions, flag


class _Options(QueueOptions, RunOptions):
    """For the flags alone. Which of the two applies depends on where the job ran."""


class _Command(JobCommand):
    allow_interspersed_args = True


@click.command(cls=_Command, epilog="An option replaces the job's own, and --env adds to it.")
@click.option("--failed", is_flag=True, help="Of a sweep, only the jobs that ended badly.")
@click.option("--current-code", is_flag=True, help="Take a new snapshot in place of the job's.")
@job_flags(_Options)
@click.option("--simulate", type=Path, metavar="FILE", help="For a run: use this machine file.")
@delivery_flags
@click.argument("job_name", metavar="JOB", shell_complete=lookup.complete_job)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGS]...")
def rerun(
    job_name: str,
    arguments: tuple[str, ...],
    follow: bool,
    report_path: Path | None,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run JOB again where it ran: here, or in the queue. ARGS are added to its arguments.

    A job with a snapshot runs from that. `last` means the newest job.
    """
    hide_from_process_list(flags["notify"])
    job, given = lookup.find(job_name), given_in(flags)
    if isinstance(job, lookup.LocalJob):
        _only(given, {*RunOptions.model_fields, "simulate"}, f"{job.id} ran outside the queue")
        given |= given_in({"report": report_path, "dry_run": dry_run, "json": as_json})
        _run_here(history.find(job.id), arguments, given)
        return
    _only(given, {*QueueOptions.model_fields, "failed", "current_code"}, f"{job.id} was queued")
    client = job.client()
    deliver(
        lambda: client.resubmission(job.id, arguments, given, note=say),
        follow=follow,
        report_path=report_path,
        dry_run=dry_run,
        as_json=as_json,
    )


def _only(given: dict[str, Any], allowed: set[str], why: str) -> None:
    if other := sorted(given.keys() - allowed):
        raise BadInput(f"job {why}, so {flag(other[0])} does not apply")


def _run_here(run: history.Run, arguments: tuple[str, ...], given: dict[str, Any]) -> None:
    from muster.commands.run import run as run_command

    past = run.recipe()
    # These are relative to where the user is now, and the job goes back to its own folder.
    paths = {name: os.path.abspath(given[name]) for name in ("report", "simulate") if name in given}
    env = [*past.flags.get("env", ()), *given.get("env", ())]
    words = [
        flag(name) if value is True else f"{flag(name)}={value}"
        for name, values in (past.flags | given | paths | {"env": env}).items()
        for value in (values if isinstance(values, list | tuple) else [values])
    ]
    try:
        os.chdir(past.folder)
    except OSError as error:
        raise BadInput(f"cannot enter {past.folder}, where it ran: {error.strerror}") from error
    os.environ["PWD"] = past.folder
    run_command.main([*words, "--", *past.command, *arguments], "muster run")
