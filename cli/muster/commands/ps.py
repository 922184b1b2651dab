import time

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from muster import history
from muster.errors import BadInput
from muster.render.report import age, state_colour
from muster.render.terminal import say, show_json
from muster_proto import finding_pb2, job_pb2, text
from muster_proto.contract_json import SCHEMA, to_json, word
from muster_proto.job_pb2 import Report

RECENT = 20


@click.command()
@click.option(
    "-a", "--all", "everything", is_flag=True, help=f"Not only the latest {RECENT} that have ended."
)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def ps(everything: bool, as_json: bool) -> None:
    """List jobs, newest first."""
    reports = []
    for place, run in enumerate(history.runs()):
        if everything or place < RECENT or run.live_socket() or run.other_host():
            try:
                reports.append(run.report())
            except BadInput as damaged:
                say(damaged.message)
    if as_json:
        show_json({"schema": SCHEMA, "jobs": [to_json(report.job) for report in reports]})
    elif not reports:
        say("there has been no run yet")
    else:
        table = Table(
            "JOB", "NAME", "STATE", "GPUS", "STARTED", "TIME", "WHY", box=None, pad_edge=False
        )
        for report in reports:
            table.add_row(*_row(report))
        console = Console()
        console.width = console.width if console.is_terminal else 400
        console.print(table)


def _row(report: Report) -> list[Text]:
    job = report.job
    gpus = [
        text.spans(node.gpus) or "CPU" for attempt in report.attempts[-1:] for node in attempt.nodes
    ]
    troubles = (f.code for f in report.findings if f.severity != finding_pb2.SEVERITY_NOTE)
    cells = [
        job.id,
        job.name,
        word(job_pb2.JobState, job.state),
        "; ".join(gpus) + (" (simulated)" if job.simulated else ""),
        time.strftime("%b %d %H:%M", time.localtime(job.submitted_at)),
        age(job),
        job.activity or next(troubles, ""),
    ]
    row = [Text(text.printable(cell)) for cell in cells]
    row[2].stylize(state_colour(job))
    return row
