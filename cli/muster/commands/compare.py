import click

from muster.commands.report import find_report
from muster.console.output import show, show_json, view
from muster.runs import lookup
from muster_analysis.report import comparing
from muster_analysis.report.terminal.comparison import comparison_json, comparison_lines


@click.command()
@click.argument("a", shell_complete=lookup.complete_job)
@click.argument("b", shell_complete=lookup.complete_job)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def compare(a: str, b: str, as_json: bool) -> None:
    """Show how run B differs from run A: in speed, in its plan, and in what it learnt.

    Each is a job or a saved JSON report. `last` means the newest job.
    """
    comparison = comparing.compare(find_report(a), find_report(b))
    if as_json:
        show_json(comparison_json(comparison))
    else:
        show(comparison_lines(comparison, view()))
