from collections.abc import Iterable

import click

from muster.console import streams
from muster.console.output import say
from muster.runs import lookup
from muster.runs.tail import last_lines
from muster_analysis.findings.lost_output import failed_writes
from muster_proto.job_pb2 import Report
from muster_proto.util import text
from muster_worker.shim.logfile import Chunk


@click.command()
@click.argument("job", default="last", shell_complete=lookup.complete_job)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option(
    "--rank", type=click.IntRange(0, 2**31 - 1), metavar="N", help="Only this rank's output."
)
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Begin with the last N lines.")
def logs(job: str, follow: bool, rank: int | None, tail: int | None) -> None:
    """Print JOB's output, each stream to its own. `last`, the default, means the newest job."""
    found = lookup.find(job)
    so_far = found.logs(False, rank)
    printed = print_chunks(so_far if tail is None else last_lines(so_far, tail))
    if rank is not None and not printed:
        _check_rank(found.report(), rank)
    if follow:
        print_chunks(found.logs(True, rank))
    # A disk that stays full has no room for the note of a gap, so the log just stops.
    for lost in failed_writes(found.report().findings):
        say(lost.summary)


def _check_rank(report: Report, rank: int) -> None:
    """Only a remark, since a restart may bring more ranks."""
    count = max((sum(node.ranks for node in one.nodes) for one in report.attempts), default=0)
    if 0 < count <= rank:
        say(f"job {report.job.id} was launched with only {text.numbered('rank', range(count))}")


def print_chunks(chunks: Iterable[Chunk]) -> bool:
    """Whether there was any."""
    chunk = None
    for chunk in chunks:
        streams.write(1 if chunk.stream == 1 else 2, chunk.data)
    return chunk is not None
