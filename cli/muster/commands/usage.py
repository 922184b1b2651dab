import click

from muster.client import Client
from muster.console.output import say, show, show_json, show_table
from muster.errors import BadInput
from muster.spec.period import USUAL_DAYS, parse_since
from muster_analysis.report import usage as words
from muster_proto.contract_json import SCHEMA, to_json


@click.command()
@click.option(
    "--since",
    metavar="TIME",
    help=f"Such as 7d or 2026-03-01. Default: all time, or {USUAL_DAYS} days with --by day.",
)
@click.option("--by", type=click.Choice(["user", "node", "day"]), default="user", show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON, with all three lists.")
@click.option("--csv", "as_csv", is_flag=True, help="Print only CSV.")
def usage(since: str | None, by: str, as_json: bool, as_csv: bool) -> None:
    """Show the cluster's GPU time, its waits, and what was lost."""
    if as_json and as_csv:
        raise BadInput("--json and --csv cannot be used together")
    start = parse_since(f"{USUAL_DAYS}d") if since is None and by == "day" else 0.0
    found = Client().usage(start if since is None else parse_since(since))
    accounts = {"user": found.users, "node": found.nodes, "day": found.days}[by]
    if as_json:
        show_json({"schema": SCHEMA, **to_json(found)})
    elif as_csv:
        show(words.as_csv(by, accounts).splitlines())
    elif not found.users:
        say("no job has run" + (" in that time" if since or start else " yet"))
    else:
        found.total.name = "(all)"
        rows = ([one.name, *words.cells(one)] for one in (*accounts, found.total))
        show_table([heading.upper() for heading in (by, *words.HEADINGS)], rows)
