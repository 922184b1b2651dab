"""A job by its name, whether it is a local run (r17), a cluster's (17) or a sweep (s17)."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import click

from muster import places
from muster.console.output import say
from muster.errors import BadInput, MusterError, Unreachable
from muster.runs import history
from muster_proto import job_pb2, specs, sweeps
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Report
from muster_worker.shim import logfile
from muster_worker.shim.logfile import Chunk

if TYPE_CHECKING:
    from muster.client import Client

POLL_S = 0.1


class Job(Protocol):
    id: str

    def report(self) -> Report: ...

    def wait(self) -> Report: ...

    def logs(self, follow: bool, rank: int | None) -> Iterator[Chunk]:
        """A second call goes on from where the first ended."""

    def skip_to_tail(self, size: int) -> bool:
        """Have `logs` leave out all but about the last `size` bytes. Returns whether any are."""

    def client(self) -> "Client":
        """Of the coordinator that runs it."""


class LocalJob:
    def __init__(self, run: history.Run) -> None:
        self.id, self._run, self._position = run.id, run, logfile.Position()

    def report(self) -> Report:
        return self._run.report()

    def wait(self) -> Report:
        while not self._has_ended():
            time.sleep(POLL_S)
        return self.report()

    def _has_ended(self) -> bool:
        return specs.has_ended(self._run.report(only_job=True).job)

    def logs(self, follow: bool, rank: int | None) -> Iterator[Chunk]:
        while True:
            last = not follow or self._has_ended()
            for chunk, position in logfile.read(str(self._run.folder), self._position):
                self._position = position
                if rank in (None, chunk.rank) or chunk.lost_bytes:
                    yield chunk
            if last:
                return
            time.sleep(POLL_S)

    def skip_to_tail(self, size: int) -> bool:
        before = self._position
        self._position = logfile.tail(str(self._run.folder), before, size)
        return self._position != before

    def client(self) -> "Client":
        from muster.client import Client

        if host := self._run.other_host():
            raise Unreachable(f"job {self.id} runs on {host}; use this command there")
        if path := self._run.live_socket():
            return Client(run_socket=path)
        raise BadInput(
            f"job {self.id} has ended: {word(job_pb2.JobState, self.report().job.state)}"
        )


class ClusterJob:
    def __init__(self, client: "Client", job_id: str) -> None:
        self.id, self._client, self._cursor = job_id, client, 0
        # The streams and ranks that are in the middle of a line.
        self._unfinished: set[tuple[int, int]] = set()

    def report(self) -> Report:
        return self._client.status(self.id)

    def wait(self) -> Report:
        return self._client.wait(self.id)

    def logs(self, follow: bool, rank: int | None) -> Iterator[Chunk]:
        for page in self._client.log_pages(self.id, follow=follow, rank=rank, cursor=self._cursor):
            self._cursor = page.cursor
            for chunk in page.chunks:
                writer, data = (chunk.stream, chunk.rank), chunk.data
                if chunk.lost_bytes:  # half a line before a gap must not join half a line after it
                    yield from (Chunk(*other, b"\n") for other in sorted(self._unfinished))
                    self._unfinished.clear()
                    data = data.lstrip(b"\n")
                if data.endswith(b"\n"):
                    self._unfinished.discard(writer)
                else:
                    self._unfinished.add(writer)
                yield Chunk(*writer, data)

    def skip_to_tail(self, size: int) -> bool:
        before = self._cursor
        self._cursor = max(self._client.log_tail(self.id, size), before)
        return self._cursor != before

    def client(self) -> "Client":
        return self._client


def cluster() -> "Client | None":
    """None if the user has not logged in to one, which spares them gRPC's import."""
    if not (os.environ.get("MUSTER_TOKEN") or os.path.exists(places.token_file())):
        return None
    from muster.client import Client

    return Client()


def find(name: str) -> Job:
    client = cluster() if name == "last" or name.isdecimal() or sweeps.is_sweep(name) else None
    if client and name != "last":
        return ClusterJob(client, name)
    if client and (newer := _newest_if_not_a_run(client)):
        return ClusterJob(client, newer)
    return LocalJob(history.find(name))


def _newest_if_not_a_run(client: "Client") -> str | None:
    run = next(history.runs(), None)
    try:
        newest = client.newest()
    except MusterError as error:
        if run is None:
            raise
        say(f"{error.message}; `last` is taken to be {run.id}")
        return None
    since = run.report().job.submitted_at if run else 0
    return (newest.sweep or newest.id) if newest and newest.submitted_at > since else None


def complete_job(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    names = ["last", *(run.id for run in history.runs())]
    with contextlib.suppress(MusterError):
        if client := cluster():
            names += [
                i.id
                for ended in (False, True)
                for i in client.jobs(ended=ended, mine=True, limit=50, fold_sweeps=True)
            ]
    return [name for name in names if name.startswith(begun)]


def complete_node(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    with contextlib.suppress(MusterError):
        if client := cluster():
            return [node.name for node in client.nodes() if node.name.startswith(begun)]
    return []
