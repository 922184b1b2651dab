"""Jobs' output, in a database of its own, so that a flood of it cannot hold up the jobs' state."""

import collections
from collections.abc import Container, Iterable
from pathlib import Path

from muster_coordinator.storage.store import Database
from muster_proto.service_pb2 import LogChunk, LogPosition, PushLogsRequest

FILE = "logs.db"
# Each job keeps its start and its end.
HEAD_BYTES = 1 << 20
JOB_BYTES = 32 << 20
TOTAL_BYTES = 4 << 30
PAGE_BYTES = 1 << 20
# What a row costs beside its data, so that many tiny chunks are bounded too.
ROW_BYTES = 64

MIGRATIONS = (
    """
    -- start is the chunk's place in the job's whole output, and so the readers' cursor.
    CREATE TABLE chunks (
        job TEXT, start INTEGER, stream INTEGER, rank INTEGER, data BLOB, PRIMARY KEY (job, start)
    );
    CREATE TABLE sizes (job TEXT PRIMARY KEY, bytes INTEGER NOT NULL);
    CREATE TABLE positions (
        job TEXT, source TEXT, segment INTEGER, offset INTEGER, PRIMARY KEY (job, source)
    );
    """,
    """
    -- Places in the output itself, with no cost of rows, by which a gap has an exact size.
    ALTER TABLE chunks ADD COLUMN offset INTEGER;
    ALTER TABLE sizes ADD COLUMN output INTEGER;
    """,
)
KNOWN_CURSORS = 10_000


class Logs(Database):
    def __init__(self, path: Path | str = ":memory:") -> None:
        super().__init__(path, MIGRATIONS, durable=False)
        # The place in the output of each cursor given out, since its row may go before it returns.
        self._offsets: collections.OrderedDict[tuple[str, int], int] = collections.OrderedDict()

    def append(self, node: str, push: PushLogsRequest) -> LogPosition:
        job, source = push.job_id, f"{push.attempt_id} {node}"
        with self.transaction():
            query = "SELECT segment, offset FROM positions WHERE job = ? AND source = ?"
            (segment, offset), *_ = self.rows(query, job, source) or [(0, 0)]
            if (push.start.segment, push.start.offset) != (segment, offset):
                return LogPosition(segment=segment, offset=offset)
            size, output = self._sizes(job)
            for chunk in push.chunks:
                if chunk.lost_bytes:  # on the node; it reads as any other gap
                    size, output = size + 1, output + chunk.lost_bytes
                    continue
                row = job, size, chunk.stream, chunk.rank, chunk.data, output
                self.rows("INSERT INTO chunks VALUES (?, ?, ?, ?, ?, ?)", *row)
                size, output = size + len(chunk.data) + ROW_BYTES, output + len(chunk.data)
            self.rows("REPLACE INTO sizes VALUES (?, ?, ?)", job, size, output)
            self.rows(
                "REPLACE INTO positions VALUES (?, ?, ?, ?)",
                job,
                source,
                push.end.segment,
                push.end.offset,
            )
            middle = job, HEAD_BYTES, size - JOB_BYTES + HEAD_BYTES
            self.rows("DELETE FROM chunks WHERE job = ? AND start BETWEEN ? AND ?", *middle)
        return push.end

    def read(self, job: str, cursor: int) -> tuple[list[LogChunk], int]:
        """A page from the cursor on, and the cursor after it."""
        found = self.rows(
            "SELECT start, coalesce(offset, start), stream, rank, data FROM chunks "
            "WHERE job = ?1 AND start >= ?2 "
            "AND start < ?3 + (SELECT min(start) FROM chunks WHERE job = ?1 AND start >= ?2) "
            "ORDER BY start",
            *(job, cursor, PAGE_BYTES),
        )
        chunks, reached = [], self._offsets.get((job, cursor), None if cursor else 0)
        for start, offset, stream, rank, data in found or [(*self._sizes(job), 0, 0, None)]:
            if start > cursor:
                chunks.append(_gap(start - cursor if reached is None else offset - reached))
                cursor, reached = start, offset
            if data is not None:
                chunks.append(LogChunk(stream=stream, rank=rank, data=data))
                cursor, reached = start + len(data) + ROW_BYTES, offset + len(data)
        if chunks and reached is not None:
            self._offsets[job, cursor] = reached
            if len(self._offsets) > KNOWN_CURSORS:
                self._offsets.popitem(last=False)
        return chunks, cursor

    def tail(self, job: str, size: int) -> int:
        """A cursor from which at least this much follows, or all there is."""
        query = "SELECT max(start) FROM chunks WHERE job = ? AND start <= ?"
        ((cursor,),) = self.rows(query, job, self._sizes(job)[0] - size)
        return int(cursor or 0)

    def mark_lost(self, jobs: Iterable[str]) -> None:
        """Whatever these jobs printed, nobody knows how much it was."""
        with self.transaction():
            for job in jobs:
                self.rows("REPLACE INTO sizes VALUES (?, 1, 0)", job)

    def forget(self, job: str) -> None:
        with self.transaction():
            for table in ("chunks", "sizes", "positions"):
                self.rows(f"DELETE FROM {table} WHERE job = ?", job)

    def shrink(self, open_jobs: Container[str]) -> None:
        """Drop the output of the oldest jobs that have ended, until the rest fits."""
        kept = self.rows(
            "SELECT job, min(bytes, ?) FROM sizes WHERE EXISTS "
            "(SELECT 1 FROM chunks WHERE chunks.job = sizes.job) ORDER BY CAST(job AS INTEGER)",
            JOB_BYTES,
        )
        excess = sum(size for _, size in kept) - TOTAL_BYTES
        for job, size in kept:
            if excess > 0 and job not in open_jobs:
                self.rows("DELETE FROM chunks WHERE job = ?", job)
                excess -= size

    def _sizes(self, job: str) -> tuple[int, int]:
        """With the cost of rows and without. Schema 1 kept only the first."""
        found = self.rows("SELECT bytes, coalesce(output, bytes) FROM sizes WHERE job = ?", job)
        return (int(found[0][0]), int(found[0][1])) if found else (0, 0)


def _gap(size: int) -> LogChunk:
    what = f"{size:,} bytes of output were dropped here" if size else "the output was lost"
    words = f"\n[muster: {what}; `submit --output FILE` keeps all of it]\n"
    return LogChunk(stream=2, rank=-1, data=words.encode(), lost_bytes=size)
