from pathlib import Path

import click

from muster.console.output import say, show, show_json, view
from muster.errors import BadInput
from muster.runs import lookup
from muster_analysis.profiling.timing import MAX_STEPS
from muster_analysis.report.terminal.profile import profile_lines
from muster_proto import specs
from muster_proto.contract_json import SCHEMA, to_json


@click.command()
@click.argument("name", metavar="[JOB]", default="last", shell_complete=lookup.complete_job)
@click.option(
    "--steps",
    type=click.IntRange(1, MAX_STEPS),
    metavar="N",
    help="Sample this many steps. Default: those of a few seconds, and at least 10.",
)
@click.option(
    "-o",
    "--output",
    type=Path,
    metavar="TRACE.json",
    help="Write a trace of all ranks, which ui.perfetto.dev opens.",
)
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def profile(name: str, steps: int | None, output: Path | None, as_json: bool) -> None:
    """Look at the next steps of the running JOB, and show which of its lines take the time."""
    job = lookup.find(name)
    if specs.has_ended((report := job.report()).job):
        if report.HasField("profile"):
            raise BadInput(f"job {job.id} has ended; `muster report {job.id}` has its last profile")
        raise BadInput(f"job {job.id} has ended; to profile a short job, start it with --profile")
    client = job.client()
    if not as_json:
        say(f"profiling job {job.id}")
    found = client.profile(job.id, steps=steps, trace=output)
    if as_json:
        show_json({"schema": SCHEMA, **to_json(found)})
    else:
        show(profile_lines(found, view()))
    if output:
        say(f"wrote {output}; open it at ui.perfetto.dev")
