import click

from muster.console.output import show, show_json, view
from muster.runs import lookup
from muster_analysis.report.terminal.job import report_lines
from muster_proto.contract_json import to_json


@click.command()
@click.argument("job", shell_complete=lookup.complete_job)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def status(job: str, as_json: bool) -> None:
    """Show how JOB stands. `last` means the newest."""
    report = lookup.find(job).report()
    if as_json:
        show_json(to_json(report))
    else:
        show(report_lines(report, view(), full=False))
