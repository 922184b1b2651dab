import click

from muster.console.output import say, view
from muster.runs import lookup
from muster_analysis.report.terminal.job import headline
from muster_proto import specs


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
        if "silent" in (activity := job.report().job.activity):
            say(f"{activity}; a second cancel stops waiting for it")
        say(headline(job.wait(), view()))
