import click

from muster import jobs
from muster.render.report import headline
from muster.render.terminal import say
from muster_proto import specs


@click.command()
@click.argument(
    "names", metavar="JOB...", nargs=-1, required=True, shell_complete=jobs.complete_job
)
def cancel(names: tuple[str, ...]) -> None:
    """Stop each JOB, and wait until it has gone. A second cancel ends the grace period."""
    found = [jobs.find(name) for name in names]
    for job in found:
        if not specs.has_ended(job.report().job):
            job.client().cancel(job.id)
    for job in found:
        if "silent" in (activity := job.report().job.activity):
            say(f"{activity}; a second cancel stops waiting for it")
        say(headline(job.wait()))
