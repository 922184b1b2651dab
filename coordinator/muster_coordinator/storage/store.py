"""The coordinator's database. Whatever is acknowledged has been committed here first."""

import contextlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from muster_proto.job_pb2 import JobInfo
from muster_proto.specs import has_ended
from muster_proto.state_pb2 import Job, Node

FILE = "muster.db"
KEPT_JOBS = 20_000

# Migration N takes the schema from version N to N + 1. They are only ever added to.
MIGRATIONS = (
    """
    CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE jobs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT UNIQUE,
        owner TEXT NOT NULL,
        request_key TEXT,
        ended INTEGER NOT NULL DEFAULT 0,
        info BLOB NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (owner, request_key)
    );
    CREATE INDEX jobs_by_end ON jobs (ended, number);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE tokens (
        hash TEXT PRIMARY KEY,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        admin INTEGER NOT NULL,
        created_at REAL NOT NULL,
        expires_at REAL
    );
    """,
    """
    CREATE TABLE recipients (
        job TEXT NOT NULL,
        url TEXT NOT NULL,
        told TEXT NOT NULL,
        PRIMARY KEY (job, url)
    )
    """,
    """
    ALTER TABLE jobs ADD COLUMN sweep TEXT;
    ALTER TABLE jobs ADD COLUMN snapshot TEXT;
    CREATE INDEX jobs_by_sweep ON jobs (sweep, ended) WHERE sweep IS NOT NULL;
    CREATE INDEX jobs_by_snapshot ON jobs (snapshot, owner, ended) WHERE snapshot IS NOT NULL;
    CREATE TABLE sweeps (number INTEGER PRIMARY KEY, owner TEXT NOT NULL, body BLOB NOT NULL);
    CREATE TABLE snapshots (
        owner TEXT NOT NULL,
        id TEXT NOT NULL,
        used_at REAL NOT NULL,
        manifest BLOB NOT NULL,
        PRIMARY KEY (owner, id)
    );
    CREATE TABLE blocks (
        number INTEGER PRIMARY KEY,
        owner TEXT NOT NULL,
        digest BLOB NOT NULL,
        size INTEGER NOT NULL,
        uses INTEGER NOT NULL DEFAULT 0,
        stored_at REAL NOT NULL,
        UNIQUE (owner, digest)
    );
    CREATE INDEX unused_blocks ON blocks (number) WHERE uses = 0;
    CREATE TABLE contents (number INTEGER PRIMARY KEY, data BLOB NOT NULL)
    """,
    """
    ALTER TABLE jobs ADD COLUMN booked INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX jobs_to_book ON jobs (ended) WHERE booked = 0;
    CREATE TABLE spells (
        number INTEGER PRIMARY KEY,
        job INTEGER NOT NULL,
        owner TEXT NOT NULL,
        node TEXT NOT NULL,
        began_at REAL NOT NULL,
        ended_at REAL NOT NULL,
        gpus REAL NOT NULL,
        outcome INTEGER NOT NULL,
        idle_s REAL NOT NULL,
        utilisation_percent REAL,
        waited_s REAL
    )
    """,
)


class StoreError(Exception):
    """The database could not be read or written. Nothing of the failed change was kept."""


class Database:
    def __init__(self, path: Path | str, migrations: Sequence[str], *, durable: bool) -> None:
        self._path = path
        try:
            self._connection = sqlite3.connect(path, timeout=10, isolation_level=None)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            # A job's environment must be gone from the file once it is erased.
            self._connection.execute(f"PRAGMA secure_delete = {'ON' if durable else 'OFF'}")
            (version,) = self._connection.execute("PRAGMA user_version").fetchone()
            if version > len(migrations):
                raise StoreError(f"{path} has schema {version}, from a newer Muster than this one")
            for number, script in list(enumerate(migrations, 1))[version:]:
                try:
                    self._connection.executescript(
                        f"BEGIN IMMEDIATE; {script}; PRAGMA user_version = {number}; COMMIT"
                    )
                finally:
                    self._connection.rollback()  # if it failed half way
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    def rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        self.rows("BEGIN IMMEDIATE")
        try:
            yield
            self.rows("COMMIT")
        finally:
            if self._connection.in_transaction:
                self.rows("ROLLBACK")

    def close(self) -> None:
        self._connection.close()

    def _unusable(self, error: sqlite3.Error) -> StoreError:
        return StoreError(f"cannot use {self._path}: {error}")


class Store(Database):
    def __init__(self, path: Path | str = ":memory:") -> None:
        super().__init__(path, MIGRATIONS, durable=True)

    def setting(self, name: str) -> bytes | None:
        found = self.rows("SELECT value FROM settings WHERE name = ?", name)
        return bytes(found[0][0]) if found else None

    def save_setting(self, name: str, value: bytes) -> None:
        self.rows("INSERT OR REPLACE INTO settings VALUES (?, ?)", name, value)

    def add_job(self, job: Job, request_key: str) -> int:
        """Makes its row, for `save_job` to fill. The row's number is its id, unless it has one."""
        insert = "INSERT INTO jobs (owner, request_key, info, body) VALUES (?, ?, x'', x'')"
        self.rows(insert, job.info.owner, request_key or None)
        ((number,),) = self.rows("SELECT last_insert_rowid()")
        job.info.id = job.info.id or str(number)
        self.rows("UPDATE jobs SET id = ? WHERE number = ?", job.info.id, number)
        return int(number)

    def save_job(self, job: Job) -> None:
        self.rows(
            "UPDATE jobs SET ended = ?, info = ?, body = ?, sweep = ?, snapshot = ? WHERE id = ?",
            has_ended(job.info),
            job.info.SerializeToString(),
            job.SerializeToString(),
            job.info.sweep or None,
            job.spec.code.snapshot or None,
            job.info.id,
        )

    def job(self, job_id: str) -> Job | None:
        found = self.rows("SELECT body FROM jobs WHERE id = ?", job_id)
        return _read_job(found[0][0]) if found else None

    def submitted_as(self, owner: str, request_key: str) -> str | None:
        found = self.rows(
            "SELECT coalesce(sweep, id) FROM jobs WHERE owner = ? AND request_key = ?",
            owner,
            request_key,
        )
        return found[0][0] if found else None

    def open_jobs(self) -> Iterator[tuple[int, Job]]:
        found = self.rows("SELECT number, body FROM jobs WHERE ended = 0 ORDER BY number")
        return ((number, _read_job(body)) for number, body in found)

    def page(self, *, ended: bool, owner: str | None, before: int, limit: int) -> list[JobInfo]:
        found = self.rows(
            "SELECT info FROM jobs WHERE ended = ? AND number < ? AND owner = coalesce(?, owner) "
            "ORDER BY number DESC LIMIT ?",
            *(ended, before, owner, limit),
        )
        return [JobInfo.FromString(info) for (info,) in found]

    def info(self, job_id: str) -> JobInfo | None:
        found = self.rows("SELECT info FROM jobs WHERE id = ?", job_id)
        return JobInfo.FromString(found[0][0]) if found else None

    def infos(self) -> Iterator[JobInfo]:
        """Oldest first."""
        found = self.rows("SELECT info FROM jobs ORDER BY number")
        return (JobInfo.FromString(info) for (info,) in found)

    def tidy(self) -> list[str]:
        """Drop the oldest history, and return its ids. Erased environments leave the WAL too."""
        # A job stays until it is in the accounts.
        old = (
            "SELECT id FROM jobs WHERE booked AND ended = 1 AND number <= (SELECT number FROM jobs "
            "WHERE ended = 1 ORDER BY number DESC LIMIT 1 OFFSET ?) ORDER BY number LIMIT 1000"
        )
        ids = [job_id for (job_id,) in self.rows(old, KEPT_JOBS)]
        if ids:
            self.rows(f"DELETE FROM jobs WHERE id IN ({old})", KEPT_JOBS)
        self.rows("PRAGMA wal_checkpoint(TRUNCATE)")
        return ids

    def nodes(self) -> list[Node]:
        return [Node.FromString(body) for (body,) in self.rows("SELECT body FROM nodes")]

    def save_node(self, node: Node) -> None:
        self.rows("INSERT OR REPLACE INTO nodes VALUES (?, ?)", node.name, node.SerializeToString())

    def remove_node(self, name: str) -> None:
        self.rows("DELETE FROM nodes WHERE name = ?", name)


def _read_job(body: bytes) -> Job:
    job = Job.FromString(body)
    if not job.HasField("restarts"):  # an older release spent one for each attempt that ended
        ended = [a for a in job.attempts if a.HasField("launched_at") and a.HasField("ended_at")]
        job.restarts = min(len(ended), job.spec.max_restarts)
    return job
