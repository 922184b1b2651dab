import math
import time
from typing import TYPE_CHECKING

import click

from muster.console.output import say, show, show_json, show_table
from muster.errors import BadInput, MusterError
from muster.runs import history, lookup
from muster_analysis.live import words
from muster_analysis.live.contract import figures_json
from muster_analysis.report.ranking import counts_in_words
from muster_analysis.report.terminal.job import state_colour
from muster_analysis.report.terminal.table import Cell
from muster_analysis.report.times import times_of, total_s
from muster_proto import job_pb2, specs
from muster_proto.contract_json import SCHEMA, to_json, word
from muster_proto.job_pb2 import JobInfo
from muster_proto.live_pb2 import LiveJob, Progress
from muster_proto.util import text
from muster_proto.util.quantities import UNKNOWN

if TYPE_CHECKING:
    from muster.client import Client

RECENT = 20
NEXT_IN_QUEUE = 20

_IF_FILLED = ("USER", "PLACE", "PRIORITY", "STEP", "STEPS/S", "LOSS")


@click.command()
@click.option(
    "-a",
    "--all",
    "everything",
    is_flag=True,
    help=f"Not only the next {NEXT_IN_QUEUE} in the queue and the latest {RECENT} that have ended, "
    "and each of a sweep's jobs.",
)
@click.option("--mine", is_flag=True, help="Leave out other users' jobs.")
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def ps(everything: bool, mine: bool, as_json: bool) -> None:
    """List your runs and the cluster's jobs: running, then queued, then ended."""
    found, failure, client = _runs(everything), None, None
    fold = not (everything or as_json)
    try:
        if client := lookup.cluster():
            found += client.jobs(mine=mine, fold_sweeps=fold)
            limit = None if everything else RECENT
            found += client.jobs(ended=True, mine=mine, limit=limit, fold_sweeps=fold)
    except MusterError as error:
        failure, client = error, None  # the local runs are still worth showing
    # A job that ended between the two calls is in both.
    found = sorted({job.id: job for job in found}.values(), key=lambda job: -job.submitted_at)
    live = _live(found, client)
    if as_json:
        jobs = [
            to_json(job) | (figures_json(live[job.id]) if job.id in live else {}) for job in found
        ]
        show_json({"schema": SCHEMA, "jobs": jobs})
    elif found:
        _show(found, live, everything)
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


def _live(jobs: list[JobInfo], cluster: "Client | None") -> dict[str, LiveJob]:
    """By id. A coordinator of an earlier release gives none."""
    going = {job.id: job for job in jobs if not specs.has_ended(job)}
    if not going:
        return {}
    from muster.live.lab import Lab

    found = Lab(cluster).scene(nodes=False).look.jobs
    return {job.info.id: job for job in found if job.info.id in going}


def _show(newest_first: list[JobInfo], live: dict[str, LiveJob], everything: bool) -> None:
    queue = [job for job in newest_first if job.state == job_pb2.JOB_STATE_QUEUED]
    ended = [job for job in newest_first if specs.has_ended(job)]
    going = [
        j for j in newest_first if not (specs.has_ended(j) or j.state == job_pb2.JOB_STATE_QUEUED)
    ]
    # A job that has just come has no place yet, and an earlier release gives none.
    queue.sort(key=lambda job: (job.queue_place or math.inf, -job.priority, job.submitted_at))
    head = queue if everything else queue[:NEXT_IN_QUEUE]
    rows = [_row(job, live.get(job.id), time.time()) for job in (*going, *head, *ended)]
    headings = [h for h in rows[0] if h not in _IF_FILLED or any(row[h] for row in rows)]
    show_table(headings, ([row[name] for name in headings] for row in rows))
    if rest := len(queue) - len(head):
        show([f"and {rest} more queued; `muster ps --all` lists them"])


def _row(job: JobInfo, live: LiveJob | None, now: float) -> dict[str, Cell]:
    progress = live.progress if live else Progress()
    figures = words.figures(progress)
    counts = counts_in_words(job) if job.counts else ""
    queued = job.owner and job.state == job_pb2.JOB_STATE_QUEUED
    waited, ran = UNKNOWN, UNKNOWN
    if times := times_of(job, now):
        waited = text.duration(times.waited_s)
        ran = "" if times.ran_s is None else text.duration(times.ran_s)
    elif (total := total_s(job, now)) is not None:
        ran = f"up to {text.duration(total)}"
    return {
        "JOB": job.id,
        "USER": job.owner,
        "NAME": job.name,
        "STATE": (word(job_pb2.JobState, job.state), state_colour(job)),
        "PLACE": str(job.queue_place or ""),
        "PRIORITY": str(job.priority) if queued else "",
        "GPUS": "" if queued else f"{job.place}{' (simulated)' * job.simulated}".strip(),
        "SUBMITTED": time.strftime("%b %d %H:%M", time.localtime(job.submitted_at)),
        "WAITED": waited,
        "RAN": ran,
        "STEP": figures.step,
        "STEPS/S": figures.rate,
        "LOSS": figures.loss,
        "WHY": "; ".join(filter(None, [counts, job.activity or job.cause, words.caveat(progress)])),
    }
