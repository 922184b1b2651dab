"""Sending an attempt's output to the coordinator, from where the coordinator says that it ends."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

import tenacity

from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import PushLogsRequest, PushLogsResponse
from muster_proto.util import text
from muster_proto.util.timeouts import within
from muster_proto.watch_pb2 import LostOutput
from muster_worker.attempt.state import Attempt
from muster_worker.shim import logfile

Push = Callable[[PushLogsRequest], Awaitable[PushLogsResponse]]

# Together they bound what a running job's flood costs the coordinator.
BATCH_BYTES = 1 << 20
BATCH_CHUNKS = 4000
BEHIND_PAUSE_S = 0.01
PAUSE_S = 0.25
RETRY_S = 1.0

log = logging.getLogger("muster")


class Upload:
    """An attempt is not done, and so keeps its folder, until the coordinator has taken it all."""

    def __init__(self, folder: Path, attempt: Attempt, push: Push) -> None:
        self._folder, self._attempt, self._push = str(folder), attempt, push
        self._position = logfile.Position(attempt.assignment.attempt_number)
        self._ended = asyncio.Event()
        self._was_hurried = False
        self._dropped_bytes = 0
        self.task = asyncio.create_task(self._run())

    async def finish(self) -> list[LostOutput]:
        """Call it once the processes have gone. Returns what the coordinator will never get."""
        self._was_hurried = self._is_hurried()
        self._ended.set()
        lost = []
        try:
            await self.task
        except grpc.aio.AioRpcError as error:
            rest = logfile.read(self._folder, self._position)
            size = sum(chunk.lost_bytes or len(chunk.data) for chunk, _ in rest)
            lost.append(LostOutput(bytes=size, reason=text.printable(str(error.details()))))
            job_id = self._attempt.assignment.job_id
            log.warning("job %s loses %d bytes of output: %s", job_id, size, lost[0].reason)
        except OSError as error:
            lost.append(LostOutput(reason=f"the node cannot read its own copy: {error.strerror}"))
        if self._dropped_bytes:
            why = "the node had no more room for output that waited to be sent"
            lost.append(LostOutput(bytes=self._dropped_bytes, reason=why, over_limit=True))
        return lost

    async def _run(self) -> None:
        push = tenacity.retry(
            retry=tenacity.retry_if_exception(self._is_worth_repeating),
            wait=tenacity.wait_fixed(RETRY_S),
            before_sleep=self._tell_of_the_wait,
        )(self._push)
        while True:
            last = self._ended.is_set()
            request, end, is_full = self._batch()
            if request.chunks:
                taken = (await push(request)).position
                if taken == request.end:
                    self._position = end
                    self._dropped_bytes += sum(chunk.lost_bytes for chunk in request.chunks)
                else:  # an earlier worker got further, or the coordinator has lost its last writes
                    offset = taken.offset
                    self._position = logfile.Position(end.attempt, taken.segment, offset, offset)
            elif last:
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._ended.wait(), BEHIND_PAUSE_S if is_full else PAUSE_S)

    def _is_worth_repeating(self, error: BaseException) -> bool:
        """Not once the coordinator has given the attempt up, or a second cancel ends the wait."""
        if not isinstance(error, grpc.aio.AioRpcError):
            return False
        impatient = self._is_hurried() and not self._was_hurried
        return not (
            self._ended.is_set() and (impatient or error.code() == grpc.StatusCode.NOT_FOUND)
        )

    def _is_hurried(self) -> bool:
        assignment = self._attempt.assignment
        return assignment.HasField("stop") and not assignment.stop.grace_s

    def _tell_of_the_wait(self, _: tenacity.RetryCallState) -> None:
        if self._ended.is_set() and not self._attempt.status.activity:
            why = "the ranks have ended, and the coordinator cannot store their output yet"
            log.warning("job %s: %s", self._attempt.assignment.job_id, why)
            self._attempt.say(f"{why}; cancel twice to give it up")

    def _batch(self) -> tuple[PushLogsRequest, logfile.Position, bool]:
        """With the position after it, and whether it was cut short."""
        size, end, is_full = 0, self._position, False
        parts: list[tuple[logfile.Chunk, bytearray]] = []
        for chunk, end in logfile.read(self._folder, self._position):  # noqa: B007
            if (
                not parts
                or parts[-1][0][:2] != chunk[:2]
                or chunk.lost_bytes
                or parts[-1][0].lost_bytes
            ):
                parts.append((chunk, bytearray()))
            parts[-1][1].extend(chunk.data)
            size += len(chunk.data)
            if is_full := size >= BATCH_BYTES or len(parts) >= BATCH_CHUNKS:
                break
        assignment = self._attempt.assignment
        request = PushLogsRequest(job_id=assignment.job_id, attempt_id=assignment.attempt_id)
        request.start.segment, request.start.offset = self._position[1:3]
        request.end.segment, request.end.offset = end[1:3]
        for (stream, rank, _, lost), data in parts:
            request.chunks.add(stream=stream, rank=rank, data=bytes(data), lost_bytes=lost)
        return request, end, is_full
