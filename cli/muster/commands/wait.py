import sys

import click

from muster.console.output import say, show_json, tell, view
from muster.runs import lookup
from muster_analysis.findings.lost_output import failed_writes
from muster_analysis.report.terminal.findings import finding_lines
from muster_analysis.report.terminal.job import headline
from muster_proto import specs
from muster_proto.contract_json import SCHEMA, to_json


@click.command()
@click.argument(
    "names", metavar="JOB...", nargs=-1, required=True, shell_complete=lookup.complete_job
)
@click.option("--json", "as_json", is_flag=True, help="Print the report, or the reports, as JSON.")
def wait(names: tuple[str, ...], as_json: bool) -> None:
    """Wait for every JOB to end, and exit with the code of the first that did not succeed."""
    jobs = [lookup.find(name) for name in names]
    for job in jobs[1:]:
        job.report()  # a mistyped id is refused now, and not after hours
    reports = []
    for job in jobs:
        reports.append(report := job.wait())
        code = "sweep-held" if specs.is_held(report.job) else report.job.cause
        if cause := next((f for f in report.findings if f.code == code), None):
            tell(finding_lines(cause, view()))
        for lost in failed_writes(report.findings):
            tell(finding_lines(lost, view()))
        say(headline(report, view()))
    if as_json:
        each = [to_json(report) for report in reports]
        show_json({"schema": SCHEMA, "reports": each} if each[1:] else each[0])
    sys.exit(next(filter(None, (specs.exit_code(report.job) for report in reports)), 0))
