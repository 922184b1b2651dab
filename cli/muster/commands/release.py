import click

from muster.client import Client
from muster.console.output import say
from muster.runs import lookup


@click.command()
@click.argument("sweep", shell_complete=lookup.complete_job)
def release(sweep: str) -> None:
    """Let the jobs of a held SWEEP start, although its first ones all crashed."""
    sweep = lookup.find(sweep).id if sweep == "last" else sweep
    Client().release(sweep)
    say(f"sweep {sweep} goes on, and will not be held again")
