import click

from muster.console.output import say, view
from muster.runs import lookup
from muster_analysis.report.terminal.job import headline
from muster_proto import job_pb2, specs


@click.command()
@click.argument(
    "names", metavar="JOB...", nargs=-1, required=True, shell_complete=lookup.complete_job
)
def cancel(names: tuple[str, ...]) -> None:
    """Stop each JOB, and wait until it has gone. A second cancel ends the grace period."""
    found = [lookup.find(name) for name in names]
    for job in found:
        if not specs.has_ended(job.report().job):
            job.client().cancel(job.id)
    for job in found:
        info = job.report().job
        if info.activity_kind == job_pb2.ACTIVITY_KIND_WORKER_SILENT:
            say(f"{info.activity}; a second cancel stops waiting for it")
        elif info.activity_kind == job_pb2.ACTIVITY_KIND_NODE_SUSPENDED:
            say(
                f"{info.activity}; the job stops once that node's `muster run` goes on or is killed"
            )
        say(headline(job.wait(), view()))
