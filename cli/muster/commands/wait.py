import sys

import click
import tenacity

from muster import history
from muster.render.report import headline
from muster.render.terminal import say, show_json
from muster_proto import specs
from muster_proto.contract_json import to_json
from muster_proto.job_pb2 import Report


@click.command()
@click.argument("job")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def wait(job: str, as_json: bool) -> None:
    """Wait for JOB to end, and exit with its code."""
    report = final_report(history.find(job))
    if as_json:
        show_json(to_json(report))
    say(headline(report))
    sys.exit(specs.exit_code(report.job))


@tenacity.retry(
    retry=tenacity.retry_if_result(lambda report: not specs.has_ended(report.job)),
    wait=tenacity.wait_exponential(multiplier=0.05, max=0.5),
)
def final_report(run: history.Run) -> Report:
    return run.report()
