import os
from pathlib import Path

import click

from muster.console.output import show, show_json, view
from muster.errors import BadInput
from muster.runs import lookup
from muster.runs.report_file import check_destination, read_report, write_report
from muster_analysis.report.terminal.job import report_lines
from muster_proto.contract_json import to_json
from muster_proto.job_pb2 import Report


def is_file(name: str) -> bool:
    return os.path.isfile(name) or "." in name or "/" in name


def find_report(name: str) -> Report:
    return read_report(Path(name)) if is_file(name) else lookup.find(name).report()


@click.command()
@click.argument("job_or_file")
@click.option("-o", "--output", type=Path, metavar="FILE", help="Write it as .json or .html.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def report(job_or_file: str, output: Path | None, as_json: bool) -> None:
    """Show the whole report of a job, or a saved one. `last` means the newest job."""
    found = find_report(job_or_file)
    if output:
        check_destination(output)
        try:
            write_report(found, output)
        except OSError as error:
            raise BadInput(f"cannot write {output}: {error.strerror}") from error
    if as_json:
        show_json(to_json(found))
    elif not output:
        show(report_lines(found, view(), full=True))
