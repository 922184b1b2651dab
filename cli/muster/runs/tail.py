"""The last lines of a job's output, as a terminal would show them."""

import collections
from collections.abc import Iterable

from muster_worker.shim.logfile import Chunk


def last_lines(chunks: Iterable[Chunk], count: int) -> list[Chunk]:
    """In the order in which they were last written to. A progress bar is one line."""
    ended: collections.deque[tuple[int, Chunk]] = collections.deque(maxlen=count)
    # By stream and rank, since their lines interleave.
    unfinished: dict[tuple[int, int], tuple[int, bytearray]] = {}
    for order, chunk in enumerate(chunks):
        writer = chunk.stream, chunk.rank
        _, line = unfinished.pop(writer, (0, bytearray()))
        *whole, rest = chunk.data.rsplit(b"\n", count + 1)
        for data in whole:
            ended.append((order, Chunk(*writer, bytes(drawn_over(line, data)) + b"\n")))
            line.clear()
        if drawn_over(line, rest):
            unfinished[writer] = order, line
    halves = [(order, Chunk(*writer, bytes(line))) for writer, (order, line) in unfinished.items()]
    ordered = sorted([*ended, *halves], key=lambda entry: entry[0])
    lines = [line for _, line in ordered[max(len(ordered) - count, 0) :]]
    # Only the very last may stay open, for `--follow` to go on with.
    closed = [line._replace(data=line.data.removesuffix(b"\n") + b"\n") for line in lines[:-1]]
    return closed + lines[-1:]


def drawn_over(line: bytearray, data: bytes) -> bytearray:
    """Add to the line. Text after a carriage return replaces it."""
    drawn = data.rstrip(b"\r")
    if drawn and (b"\r" in drawn or line.endswith(b"\r")):
        line[:] = data[drawn.rfind(b"\r") + 1 :]
    else:
        line += data
    return line
