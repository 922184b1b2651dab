import click

from muster.client import Client
from muster.console.output import say
from muster.runs import lookup
from muster_proto.util import text


# So that a negative number is not taken for an option.
@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("job", shell_complete=lookup.complete_job)
@click.argument("number", metavar="N", type=click.IntRange(-(2**31) + 1, 2**31 - 1))
def priority(job: str, number: int) -> None:
    """As an administrator, give a queued JOB, or a sweep's, the priority N."""
    client = Client()
    count = client.prioritise(client.named(job), number)
    say(f"gave {text.counted(count, 'job')} priority {number}")
