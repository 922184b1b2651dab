import re

import click

from muster.client import Client
from muster.console.output import say
from muster.errors import BadInput
from muster.runs import lookup
from muster_proto.util.text import printable


def parse_place(place: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([^:]+)(?::([0-9]{1,4}))?", printable(place))
    if not match:
        raise BadInput(f"'{place}' is not NODE or NODE:GPU, such as gpu01:3")
    return match[1], None if match[2] is None else int(match[2])


@click.command()
@click.argument("place", metavar="NODE[:GPU]", shell_complete=lookup.complete_node)
@click.option("--reason", default="", help="Shown by `muster nodes`.")
def drain(place: str, reason: str) -> None:
    """Keep new jobs off a node or one of its GPUs. Running jobs go on."""
    Client().drain(*parse_place(place), printable(reason))
    say(f"{place} takes no new job")
