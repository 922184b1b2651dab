import math
import re

import click

from muster.client import Client
from muster.console.output import say, show_json, show_table
from muster.errors import BadInput
from muster.spec.options import flag, parse_duration
from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.sharing_pb2 import Limits
from muster_proto.util import text

_FIELDS = tuple(Limits.DESCRIPTOR.fields_by_name)


@click.command(epilog="Each option also takes `off` for no limit, and `default` to forget a value.")
@click.argument("user", default="")
@click.option("--max-gpus", metavar="N", help="GPUs at once.")
@click.option("--max-priority", metavar="N", help="The highest --priority.")
@click.option("--max-time", "max_time_s", metavar="TIME", help="The longest --time.")
@click.option(
    "--idle-timeout", "idle_timeout_s", metavar="TIME", help="For a job whose GPUs are unused."
)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def limits(user: str, as_json: bool, **options: str | None) -> None:
    """Show limits, or as an administrator set them. With no USER they are everyone's defaults."""
    user = text.printable(user)
    given = {name: _parse(name, value) for name, value in options.items() if value is not None}
    if given and user.strip("()").lower() in ("default", "defaults", "all", "everyone"):
        say(f"'{user}' is taken for an account's name; leave it out to set everyone's limits")
    table = Client().set_limits(user, **given) if given else Client().limits()
    rows = {}
    for name in ("", *([user] if user else sorted(table.users))):
        rows[name] = Limits()
        rows[name].MergeFrom(table.defaults)
        rows[name].MergeFrom(table.users.get(name, Limits()))
    if as_json:
        users = [{"name": name, **_json(row)} for name, row in rows.items() if name]
        show_json({"schema": SCHEMA, "defaults": _json(rows[""]), "users": users})
    else:
        cells = ([name or "(default)", *_cells(row)] for name, row in rows.items())
        show_table(("USER", "MAX GPUS", "MAX PRIORITY", "MAX TIME", "IDLE TIMEOUT"), cells)


def _parse(name: str, value: str) -> float | None:
    option, value = flag(name.removesuffix("_s")), value.strip().lower()
    if value in ("default", "off"):
        return math.inf if value == "off" else None
    if not name.endswith("_s"):
        if not re.fullmatch("-?[0-9]{1,9}" if name == "max_priority" else "[0-9]{1,9}", value):
            raise BadInput(f"{option}: '{value[:80]}' is not a number such as 4, off or default")
        return int(value)
    try:
        if seconds := parse_duration(value):
            return seconds
    except ValueError as error:
        raise BadInput(f"{option}: {error}") from error
    raise BadInput(f"{option}: 0 would end every job at once; use 'off' for no limit")


def _json(row: Limits) -> dict[str, float | None]:
    """None is no limit."""
    values = dict.fromkeys(_FIELDS) | to_json(row)
    return {name: v if v is None or name.endswith("_s") else int(v) for name, v in values.items()}


def _cells(row: Limits) -> list[str]:
    return [
        "off" if value is None else text.duration(value) if name.endswith("_s") else str(value)
        for name, value in _json(row).items()
    ]
