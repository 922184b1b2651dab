import click

from muster.client import Client
from muster.console.output import say
from muster.runs import lookup


@click.command()
@click.argument(
    "jobs", nargs=-1, required=True, metavar="JOB...", shell_complete=lookup.complete_job
)
def release(jobs: tuple[str, ...]) -> None:
    """Let held jobs start, or those of a sweep whose first ones all crashed."""
    client = Client()
    for job in map(client.named, jobs):
        client.release(job)
        say(f"{job} is released")
