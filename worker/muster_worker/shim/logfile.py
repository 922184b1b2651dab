"""A job's kept output: chunks in the order written, each with its stream and rank.

An attempt writes output.ATTEMPT.SEGMENT. The first segment and the latest few are kept, so a
flood costs neither the start of the log nor its end. sizes.ATTEMPT has the bytes of output in each
full segment, so that a reader can say how large a gap is.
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
_SIZE = struct.Struct("<Q")


class Chunk(NamedTuple):
    stream: int  # 1 or 2
    rank: int  # -1 for the launcher's own
    data: bytes
    # Of a gap, which `data` tells of.
    lost_bytes: int = 0


# The streams and ranks whose last line is unfinished.
Unfinished = frozenset[tuple[int, int]]


class Position(NamedTuple):
    attempt: int = 0
    segment: int = 0
    offset: int = 0
    # The bytes of output before it in the segment, or at most that many.
    passed: int = 0
    unfinished: Unfinished = frozenset()


def gap_note(lost_bytes: int, why: str) -> bytes:
    return f"[muster: {lost_bytes} bytes were dropped here: {why}]\n".encode()


def _gap(lost_bytes: int, why: str, unfinished: Unfinished) -> list[Chunk]:
    """Half a line before a gap must not join half a line after it."""
    ends = [Chunk(stream, rank, b"\n") for stream, rank in sorted(unfinished)]
    return [*ends, Chunk(2, -1, gap_note(lost_bytes, why), lost_bytes)]


def _after(unfinished: Unfinished, chunk: Chunk) -> Unfinished:
    if (chunk[:2] in unfinished) == chunk.data.endswith(b"\n"):
        return unfinished ^ {(chunk.stream, chunk.rank)}
    return unfinished


class Writer:
    """Failing to keep the log never fails the job. Its owner reports `lost_bytes` and `why`."""

    def __init__(self, folder: str, attempt: int) -> None:
        self.lost_bytes, self.why = 0, ""
        self._folder, self._attempt = folder, attempt
        self._segment = self._size = self._passed = self._untold = 0
        self._unfinished: Unfinished = frozenset()
        self._fd: int | None = None

    def write(self, chunk: Chunk) -> None:
        try:
            if self._untold:
                self._append([*_gap(self._untold, self.why, self._unfinished), chunk])
            else:
                self._append([chunk])
            self._untold = 0
        except OSError as error:
            self.lost_bytes += len(chunk.data)
            self._untold += len(chunk.data)
            self.why = error.strerror or str(error)

    def _append(self, chunks: list[Chunk]) -> None:
        """All of them or none."""
        if self._fd is not None and self._size >= SEGMENT_BYTES:
            self._close_segment(self._fd)
        if self._fd is None:
            self._fd = _open(_segment_path(self._folder, self._attempt, self._segment))
        records = b"".join(_HEADER.pack(c.stream, c.rank, len(c.data)) + c.data for c in chunks)
        done = 0
        try:
            while done < len(records):
                done += os.pwrite(self._fd, records[done:], self._size + done)
        except OSError:
            os.ftruncate(self._fd, self._size)
            raise
        self._size += done
        for chunk in chunks:
            self._passed += len(chunk.data)
            self._unfinished = _after(self._unfinished, chunk)

    def _close_segment(self, fd: int) -> None:
        # Without its size, a reader takes a segment to have had no headers.
        with (
            contextlib.suppress(OSError),
            open(_open(_sizes_path(self._folder, self._attempt)), "wb") as sizes,
        ):
            sizes.seek(self._segment * _SIZE.size)
            sizes.write(_SIZE.pack(self._passed))
        self._segment, self._size, self._passed, self._fd = self._segment + 1, 0, 0, None
        os.close(fd)
        if self._segment > LATEST_SEGMENTS:
            os.unlink(_segment_path(self._folder, self._attempt, self._segment - LATEST_SEGMENTS))


def copy_attempt(source: str, target: str, attempt: int) -> None:
    """Replace what `target` has of the attempt's output."""
    patterns = f"output.{attempt}.*", f"sizes.{attempt}"
    names = {path.name for pattern in patterns for path in Path(source).glob(pattern)}
    for name in names:
        shutil.copy(Path(source, name), Path(target, f".{name}"))
        Path(target, f".{name}").replace(Path(target, name))
    for path in Path(target).glob(patterns[0]):
        if path.name not in names:
            path.unlink()


def read(folder: str, start: Position = Position()) -> Iterator[tuple[Chunk, Position]]:  # noqa: B008
    """Each whole chunk from `start` on, with the position after it."""
    at, exhausted = start, False
    for attempt, segment in _segments(folder, start):
        with (
            contextlib.suppress(FileNotFoundError),  # the next segment tells of the gap
            open(_segment_path(folder, attempt, segment), "rb") as file,
        ):
            if attempt != at.attempt:
                at, exhausted = Position(attempt, unfinished=at.unfinished), False
            if segment != at.segment:
                lost = _bytes_in(folder, attempt, range(at.segment + exhausted, segment))
                lost -= 0 if exhausted else at.passed
                why = "the log grew too large, and --output would keep it all"
                *ends, note = _gap(lost, why, at.unfinished)
                if lost > 0:
                    for end in ends:
                        at = at._replace(unfinished=_after(at.unfinished, end))
                        yield end, at
                    yield note, Position(attempt, segment)
                at = Position(attempt, segment, unfinished=at.unfinished)
            _, _, offset, passed, unfinished = at
            file.seek(offset)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                stream, rank, length = _HEADER.unpack(header)
                chunk = Chunk(stream, rank, file.read(min(length, SEGMENT_BYTES)))
                if len(chunk.data) < length:
                    break
                offset, passed = offset + _HEADER.size + length, passed + length
                unfinished = _after(unfinished, chunk)
                at = Position(attempt, segment, offset, passed, unfinished)
                yield chunk, at
            exhausted = True


def tail(folder: str, start: Position, size: int) -> Position:
    """From `start` on, the last place that at least `size` bytes of the files follow."""
    segments = _segments(folder, start)
    for attempt, segment in reversed(segments):
        at = start if (attempt, segment) == start[:2] else Position(attempt, segment)
        with (
            contextlib.suppress(FileNotFoundError),
            open(_segment_path(folder, attempt, segment), "rb") as file,
        ):
            latest = os.fstat(file.fileno()).st_size - size
            if latest <= at.offset:
                size = at.offset - latest
                continue
            # Only a header says where the next one is.
            offset, passed = at.offset, at.passed
            file.seek(offset)
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length = _HEADER.unpack(header)[2]
                if offset + _HEADER.size + length > latest:
                    break
                offset, passed = file.seek(length, os.SEEK_CUR), passed + length
            moved = offset != at.offset or (attempt, segment) != segments[0]
            return Position(attempt, segment, offset, passed) if moved else start
    return start


def _segments(folder: str, start: Position) -> list[tuple[int, int]]:
    try:
        names = [name.split(".") for name in os.listdir(folder) if name.startswith("output.")]
    except FileNotFoundError:
        return []
    segments = [(int(n[1]), int(n[2])) for n in names if len(n) == 3 and (n[1] + n[2]).isdecimal()]
    return sorted(s for s in segments if s >= start[:2])


def _bytes_in(folder: str, attempt: int, segments: range) -> int:
    sizes = b""
    with contextlib.suppress(FileNotFoundError):
        sizes = Path(_sizes_path(folder, attempt)).read_bytes() if segments else b""
    each = (sizes[n * _SIZE.size : (n + 1) * _SIZE.size] for n in segments)
    return sum(int.from_bytes(size, "little") or SEGMENT_BYTES for size in each)


def _segment_path(folder: str, attempt: int, segment: int) -> str:
    return os.path.join(folder, f"output.{attempt}.{segment}")


def _sizes_path(folder: str, attempt: int) -> str:
    return os.path.join(folder, f"sizes.{attempt}")


def _open(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
