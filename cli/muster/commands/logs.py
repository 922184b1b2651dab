import collections
import sys
import time
from collections.abc import Iterable, Iterator

import click

from muster import history
from muster_proto import specs
from muster_worker.shim import logfile
from muster_worker.shim.logfile import Chunk

POLL_S = 0.2


@click.command()
@click.argument("job", default="last")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--rank", type=click.IntRange(0), metavar="N", help="Only this rank's output.")
@click.option("--tail", type=click.IntRange(0), metavar="N", help="Begin with the last N lines.")
def logs(job: str, follow: bool, rank: int | None, tail: int | None) -> None:
    """Print JOB's output, each stream to its own. `last`, the default, means the newest job."""
    run = history.find(job)
    position = logfile.Position()

    def unread() -> Iterator[Chunk]:
        nonlocal position
        for chunk, position in logfile.read(str(run.folder), position):  # noqa: B007, B020
            if rank in (None, chunk.rank):
                yield chunk

    _print(unread() if tail is None else _last_lines(unread(), tail))
    while follow:
        follow = not specs.has_ended(run.report().job)
        time.sleep(POLL_S if follow else 0)
        _print(unread())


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


def _print(chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        stream = (sys.stdout if chunk.stream == 1 else sys.stderr).buffer
        stream.write(chunk.data)
        stream.flush()
