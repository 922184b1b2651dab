import click

from muster.console.output import say, show, show_json, view
from muster.runs import lookup
from muster_analysis.report.terminal.findings import stack_lines
from muster_proto.contract_json import SCHEMA, to_json


@click.command()
@click.argument("name", metavar="[JOB]", default="last", shell_complete=lookup.complete_job)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def stacks(name: str, as_json: bool) -> None:
    """Show where each of JOB's ranks stands now, innermost frame first."""
    job = lookup.find(name)
    found = job.client().stacks(job.id)
    if as_json:
        show_json({"schema": SCHEMA, "stacks": [to_json(stack) for stack in found]})
    elif found:
        show(line for stack in found for line in stack_lines(stack, view(), full=True))
    else:
        say("no rank has reported a stack: they are stopped, unwatched or not Python")
