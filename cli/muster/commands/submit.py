import contextlib
import os
import shlex
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from muster.client import Client
from muster.commands.logs import print_chunks
from muster.console.output import say, show, show_json, view
from muster.console.progress import Progress
from muster.errors import BadInput, CannotWrite, MusterError
from muster.runs.lookup import ClusterJob
from muster.runs.report_file import check_destination, save_report
from muster.spec.flags import F, JobCommand, job_flags
from muster.spec.notify import hide_from_process_list
from muster.spec.options import QueueOptions
from muster.spec.submission import Submission, submission_of
from muster_analysis.report.ranking import counts_in_words
from muster_analysis.report.terminal.job import headline
from muster_analysis.report.terminal.training import closing_words
from muster_proto import job_pb2, specs, sweeps
from muster_proto.contract_json import SCHEMA
from muster_proto.util import text


def delivery_flags(command: F) -> F:
    for option in reversed(
        [
            click.option(
                "-f",
                "--follow",
                is_flag=True,
                help="Show the output, and exit with the job's code.",
            ),
            click.option(
                "--report",
                "report_path",
                type=Path,
                metavar="FILE",
                help="Wait, and write the report as .json or .html.",
            ),
            click.option(
                "--dry-run",
                is_flag=True,
                help="Queue only the preflight, and print its plan and commands.",
            ),
            click.option("--json", "as_json", is_flag=True, help="Print the id as JSON."),
        ]
    ):
        command = option(command)
    return command


@click.command(
    cls=JobCommand, epilog="Options beat the spec's keys. `muster schema` describes those."
)
@job_flags(QueueOptions)
@delivery_flags
@click.argument(
    "command", nargs=-1, type=click.UNPROCESSED, metavar="(SPEC.yaml | SCRIPT [ARGS]...)"
)
def submit(
    command: tuple[str, ...],
    follow: bool,
    report_path: Path | None,
    dry_run: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Queue a job on the cluster, and print its id."""
    hide_from_process_list(flags["notify"])
    deliver(
        lambda: submission_of(command, flags, say),
        follow=follow,
        report_path=report_path,
        dry_run=dry_run,
        as_json=as_json,
    )


def deliver(
    prepare: Callable[[], Submission],
    *,
    follow: bool,
    report_path: Path | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    if as_json and (follow or dry_run):
        raise BadInput("--json prints only the id, so it cannot be used with --follow or --dry-run")
    if report_path:
        check_destination(report_path)
    submission = prepare()
    if dry_run and submission.grid:
        _list_members(submission, submission.grid)
        return
    submission.spec.purpose = job_pb2.PURPOSE_DRY_RUN if dry_run else job_pb2.PURPOSE_RUN
    client = Client()
    job_id = client.send(submission, say)
    progress, unwritten = Progress(), 0
    try:
        try:
            if as_json:
                show_json({"schema": SCHEMA, "id": job_id})
            elif not dry_run:
                show([job_id])
            if follow and not submission.grid:
                _print_output(client, job_id, progress)
        except CannotWrite as error:
            say(f"job {job_id} was submitted and goes on, but Muster {error.message}")
            unwritten = error.exit_code
        if not (dry_run or report_path or (follow and not unwritten)):
            sys.exit(unwritten)
        counts = None
        for report in client.follow(job_id):
            progress.update(report)
            if follow and submission.grid and report.job.counts != counts:
                counts = report.job.counts
                say(counts_in_words(report.job))
    except KeyboardInterrupt:
        say(f"job {job_id} goes on; `muster cancel {job_id}` stops it")
        raise
    if report_path:
        save_report(report, report_path)
    if dry_run and report.attempts:
        show(shlex.join(node.command) for node in report.attempts[0].nodes)
    else:
        for words in (*closing_words(report), headline(report, view())):
            say(words)
    sys.exit(specs.exit_code(report.job) or unwritten)


def _list_members(submission: Submission, grid: job_pb2.Grid) -> None:
    template = sweeps.Template(submission.spec, submission.variables)
    for place in grid.only or range(sweeps.size(grid.parameters)):
        member = template.member(sweeps.combination(grid.parameters, place))
        show([text.one_line(f"{shlex.join(map(os.fsdecode, member.command))}  # {member.name}")])


def _print_output(client: Client, job_id: str, progress: Progress) -> None:
    """Until the job ends. The last report is left to the caller, so that it comes last."""
    done = threading.Event()

    def tell_progress() -> None:
        with contextlib.suppress(MusterError):  # the output's stream fails too, and says why
            for report in client.follow(job_id):
                if done.is_set() or specs.has_ended(report.job):
                    return
                progress.update(report)

    telling = threading.Thread(target=tell_progress, daemon=True)
    telling.start()
    try:
        print_chunks(ClusterJob(client, job_id).logs(True, None))
        telling.join()
    finally:
        done.set()
