import sys

import click

from muster.console.output import say, show_json, tell, view
from muster.runs import lookup
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.job import headline
from muster_proto import specs
from muster_proto.contract_json import to_json


@click.command()
@click.argument("job", shell_complete=lookup.complete_job)
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def wait(job: str, as_json: bool) -> None:
    """Wait for JOB to end, and exit with its code."""
    report = lookup.find(job).wait()
    if as_json:
        show_json(to_json(report))
    if cause := next((f for f in report.findings if f.code == report.job.cause), None):
        tell(finding_lines(cause, view()))
    say(headline(report, view()))
    sys.exit(specs.exit_code(report.job))
