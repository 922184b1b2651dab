"""A job's kept output: chunks in the order written, each with its stream and rank.

An attempt writes output.ATTEMPT.SEGMENT. The first segment and the latest few are kept, so a
flood costs neither the start of the log nor its end.
"""

import contextlib
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SEGMENT_BYTES = 32 << 20
LATEST_SEGMENTS = 3

_HEADER = struct.Struct("<BiI")  # stream, rank, length


class Chunk(NamedTuple):
    stream: int  # 1 or 2
    rank: int  # -1 for the launcher's own
    data: bytes


class Position(NamedTuple):
    attempt: int = 0
    segment: int = 0
    offset: int = 0


class Writer:
    """Failing to keep the log never fails the job."""

    def __init__(self, folder: str, attempt: int) -> None:
        self._stem = os.path.join(folder, f"output.{attempt}.")
        self._segment, self._size = -1, SEGMENT_BYTES
        self._fd: int | None = None

    def write(self, chunk: Chunk) -> None:
        if self._size >= SEGMENT_BYTES:
            self._next_segment()
        record = _HEADER.pack(chunk.stream, chunk.rank, len(chunk.data)) + chunk.data
        if self._fd is not None:
            with contextlib.suppress(OSError):
                if os.pwrite(self._fd, record, self._size) == len(record):
                    self._size += len(record)
                else:
                    os.ftruncate(self._fd, self._size)  # the disk is full

    def _next_segment(self) -> None:
        self._segment, self._size = self._segment + 1, 0
        with contextlib.suppress(OSError):
            if self._fd is not None:
                fd, self._fd = self._fd, None
                os.close(fd)
            self._fd = os.open(f"{self._stem}{self._segment}", os.O_WRONLY | os.O_CREAT, 0o600)
            if self._segment > LATEST_SEGMENTS:
                os.unlink(f"{self._stem}{self._segment - LATEST_SEGMENTS}")


def copy_attempt(source: str, target: str, attempt: int) -> None:
    """Replace what `target` has of the attempt's output."""
    pattern = f"output.{attempt}.*"
    names = {path.name for path in Path(source).glob(pattern)}
    for name in names:
        shutil.copy(Path(source, name), Path(target, f".{name}"))
        Path(target, f".{name}").replace(Path(target, name))
    for path in Path(target).glob(pattern):
        if path.name not in names:
            path.unlink()


def read(folder: str, start: Position = Position()) -> Iterator[tuple[Chunk, Position]]:  # noqa: B008
    """Each whole chunk from `start` on, with the position after it."""
    try:
        names = [name.split(".") for name in os.listdir(folder) if name.startswith("output.")]
    except OSError:
        return
    segments = [(int(n[1]), int(n[2])) for n in names if len(n) == 3 and (n[1] + n[2]).isdecimal()]
    last = start[:2]
    for attempt, segment in sorted(s for s in segments if s >= start[:2]):
        offset = start.offset if (attempt, segment) == start[:2] else 0
        if attempt == last[0] and segment > last[1] + 1:
            note = b"\n[muster: the log grew too large, and a part was dropped here]\n"
            yield Chunk(2, -1, note), Position(attempt, segment, 0)
        last = attempt, segment
        path = os.path.join(folder, f"output.{attempt}.{segment}")
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            file.seek(offset)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                stream, rank, length = _HEADER.unpack(header)
                data = file.read(min(length, SEGMENT_BYTES))
                if len(data) < length:
                    break
                yield Chunk(stream, rank, data), Position(attempt, segment, file.tell())
