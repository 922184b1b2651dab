import time

import click

from muster.console.output import say, show_json, show_table, view
from muster.errors import BadInput, MusterError
from muster.runs import history, lookup
from muster_analysis.report.terminal.job import age, state_colour
from muster_analysis.report.terminal.table import Cell
from muster_proto import job_pb2
from muster_proto.contract_json import SCHEMA, to_json, word
from muster_proto.job_pb2 import JobInfo
from muster_proto.util.quantities import UNKNOWN

RECENT = 20


@click.command()
@click.option(
    "-a", "--all", "everything", is_flag=True, help=f"Not only the latest {RECENT} that have ended."
)
@click.option("--mine", is_flag=True, help="Leave out other users' jobs.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def ps(everything: bool, mine: bool, as_json: bool) -> None:
    """List your runs and the cluster's jobs, newest first."""
    found, failure = _runs(everything), None
    try:
        if client := lookup.cluster():
            found += client.jobs(mine=mine)
            found += client.jobs(ended=True, mine=mine, limit=None if everything else RECENT)
    except MusterError as error:
        failure = error  # the local runs are still worth showing
    # A job that ended between the two calls is in both.
    found = sorted({job.id: job for job in found}.values(), key=lambda job: -job.submitted_at)
    if as_json:
        show_json({"schema": SCHEMA, "jobs": [to_json(job) for job in found]})
    elif found:
        owners = any(job.owner for job in found)
        headings = (
            "JOB",
            *(["USER"] if owners else []),
            "NAME",
            "STATE",
            "GPUS",
            "SUBMITTED",
            "TIME",
            "WHY",
        )
        show_table(headings, (_row(job, owners) for job in found))
    elif not failure:
        say("there has been no job yet")
    if failure:
        raise failure


def _runs(everything: bool) -> list[JobInfo]:
    found = []
    for place, run in enumerate(history.runs()):
        if everything or place < RECENT or run.live_socket() or run.other_host():
            try:
                found.append(run.report(only_job=True).job)
            except BadInput as damaged:
                say(damaged.message)
    return found


def _row(job: JobInfo, owners: bool) -> list[Cell]:
    return [
        job.id,
        *([job.owner] if owners else []),
        job.name,
        (word(job_pb2.JobState, job.state), state_colour(job)),
        job.place + (" (simulated)" if job.simulated else ""),
        time.strftime("%b %d %H:%M", time.localtime(job.submitted_at)),
        age(job, view()) or UNKNOWN,
        job.activity or job.cause,
    ]
