import signal
import sys
from typing import Any

import click

from muster.client import Client
from muster.console.output import say, view
from muster.console.progress import Progress
from muster.runs.lookup import complete_job
from muster.spec.flags import job_flags
from muster.spec.options import QueueOptions
from muster.spec.shell import DEFAULT_TIME, OPTIONS, shell_request
from muster_analysis.report.terminal.job import headline
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import Report
from muster_proto.util import text

_COMMAND = "muster.command"


class _ShellCommand(click.Command):
    """Click forgets where the -- was, which alone tells a job from a command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta[_COMMAND] = args[end + 1 :]
        ctx.token_normalize_func = lambda name: name.replace("_", "-")
        return super().parse_args(ctx, args[:end])


@click.command(
    cls=_ShellCommand,
    epilog=f"The default --time is {DEFAULT_TIME}. Beside a job, only --node applies. With a "
    "spec, the shell gets that job's GPUs, folder, variables and image.",
)
@job_flags(QueueOptions, only=OPTIONS)
@click.argument(
    "job", default="", metavar="[JOB | SPEC.yaml] [-- COMMAND...]", shell_complete=complete_job
)
@click.pass_context
def shell(context: click.Context, /, job: str, **flags: Any) -> None:
    """Open a shell on GPUs from the queue, or beside your running JOB."""
    command = context.meta[_COMMAND]
    request = shell_request(job, command, flags, say)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # restores the terminal
    progress = Progress()

    def tell(report: Report) -> None:
        # A command that failed in the shell is the user's own business.
        if report.job.state not in (job_pb2.JOB_STATE_SUCCEEDED, job_pb2.JOB_STATE_FAILED):
            progress.update(report)
            if specs.has_ended(report.job):
                say(headline(report, view()))
        if report.job.state == job_pb2.JOB_STATE_RUNNING and not command:
            limit_s = report.job.time_limit_s
            limit = f", for at most {text.duration(limit_s)}" if limit_s else ""
            say(f"this shell is job {report.job.id}{limit}; `exit` frees its GPUs")

    with Client() as client:
        sys.exit(client.open_shell(request, command, tell))
