import click

from muster.client import Client
from muster.commands.drain import parse_place
from muster.console.output import say
from muster.runs import lookup


@click.command()
@click.argument("place", metavar="NODE[:GPU]", shell_complete=lookup.complete_node)
def resume(place: str) -> None:
    """Put a node or a GPU back into use, lift its quarantine, and probe its pairs again."""
    Client().resume(*parse_place(place))
    say(f"{place} is back in use")
