import collections
import sys
from collections.abc import Iterable

import click

from muster import jobs
from muster_worker.shim.logfile import Chunk


@click.command()
@click.argument("job", default="last", shell_complete=jobs.complete_job)
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option(
    "--rank", type=click.IntRange(0, 2**31 - 1), metavar="N", help="Only this rank's output."
)
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Begin with the last N lines.")
def logs(job: str, follow: bool, rank: int | None, tail: int | None) -> None:
    """Print JOB's output, each stream to its own. `last`, the default, means the newest job."""
    found = jobs.find(job)
    if tail is not None:
        print_chunks(_last_lines(found.logs(False, rank), tail))
    print_chunks(found.logs(follow, rank))


def _last_lines(chunks: Iterable[Chunk], count: int) -> list[Chunk]:
    lines: collections.deque[list[Chunk]] = collections.deque(maxlen=count)
    line: list[Chunk] = []
    for chunk in chunks:
        *ended, rest = chunk.data.split(b"\n")
        for data in ended[-count - 1 :]:
            lines.append([*line, chunk._replace(data=data + b"\n")])
            line = []
        line += [chunk._replace(data=rest)] if rest else []
    lines.extend([line] if line else [])
    return [chunk for line in lines for chunk in line]


def print_chunks(chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        stream = (sys.stdout if chunk.stream == 1 else sys.stderr).buffer
        stream.write(chunk.data)
        stream.flush()
