import click

from muster.client import Client
from muster.console.output import say
from muster.runs import lookup
from muster_proto.util import text


@click.command()
@click.argument(
    "jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=lookup.complete_job
)
def hold(jobs: tuple[str, ...]) -> None:
    """Keep queued jobs, or a sweep's, from starting until `muster release`."""
    client = Client()
    for job in map(client.named, jobs):
        say(f"held {text.counted(client.hold(job), 'job')}; `muster release {job}` undoes that")
