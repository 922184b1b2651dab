"""Where a run's coordinator keeps what its workers upload: the run's folder, not a database."""

from collections.abc import Callable
from pathlib import Path

from muster_coordinator.storage.logs import Logs
from muster_proto.service_pb2 import LogPosition, PushLogsRequest
from muster_proto.state_pb2 import Job
from muster_worker.shim import logfile


class RunLogs(Logs):
    def __init__(self, folder: Path | None, job_of: Callable[[str], Job]) -> None:
        """A run that is not kept has no folder."""
        super().__init__()
        self._folder, self._job_of = folder, job_of
        self._writers: dict[int, logfile.Writer] = {}
        self._positions: dict[tuple[str, str], LogPosition] = {}

    def append(self, node: str, push: PushLogsRequest) -> LogPosition:
        source, attempt = (push.attempt_id, node), self._job_of(push.job_id).attempts[-1].number
        if push.start == self._positions.setdefault(source, LogPosition()):
            writer = self._writers.setdefault(attempt, logfile.Writer(str(self._folder), attempt))
            for chunk in push.chunks if self._folder else ():
                writer.write(logfile.Chunk(1 if chunk.stream == 1 else 2, chunk.rank, chunk.data))
            self._positions[source] = push.end
        return self._positions[source]
