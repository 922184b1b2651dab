"""Where a run's coordinator keeps what its workers upload: the run's folder, not a database."""

from collections.abc import Callable

from muster_coordinator.storage.logs import Logs
from muster_proto.service_pb2 import LogPosition, PushLogsRequest
from muster_proto.state_pb2 import Job
from muster_worker.shim import logfile


class RunLogs(Logs):
    def __init__(
        self, keep: Callable[[int, logfile.Chunk], None], job_of: Callable[[str], Job]
    ) -> None:
        """`keep` takes the attempt's number too."""
        super().__init__()
        self._keep, self._job_of = keep, job_of
        self._positions: dict[tuple[str, str], LogPosition] = {}

    def append(self, node: str, push: PushLogsRequest) -> LogPosition:
        source, attempt = (push.attempt_id, node), self._job_of(push.job_id).attempts[-1].number
        if push.start == self._positions.setdefault(source, LogPosition()):
            for chunk in push.chunks:
                stream = 1 if chunk.stream == 1 else 2
                self._keep(attempt, logfile.Chunk(stream, chunk.rank, chunk.data))
            self._positions[source] = push.end
        return self._positions[source]
