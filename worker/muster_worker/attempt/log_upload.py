"""Sending an attempt's output to the coordinator, from where the coordinator says that it ends."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from pathlib import Path

import tenacity

from muster_proto.node_pb2 import Assignment
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import LogPosition, PushLogsRequest, PushLogsResponse
from muster_proto.util.timeouts import within
from muster_worker.shim import logfile

Push = Callable[[PushLogsRequest], Awaitable[PushLogsResponse]]

# Together they bound what a running job's flood costs the coordinator.
BATCH_BYTES = 512 << 10
PAUSE_S = 0.25
BATCH_CHUNKS = 2000

# The coordinator will not take this output, however often it is asked.
_FINAL = (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INTERNAL)


async def upload(folder: Path, assignment: Assignment, push: Push, ended: asyncio.Event) -> None:
    """Returns once the attempt has ended and all its output has been taken."""

    def may_pass(error: BaseException) -> bool:
        return isinstance(error, grpc.aio.AioRpcError) and not (
            ended.is_set() and error.code() in _FINAL
        )

    send = tenacity.retry(retry=tenacity.retry_if_exception(may_pass), wait=tenacity.wait_fixed(1))
    position = LogPosition()
    with contextlib.suppress(grpc.aio.AioRpcError):
        while True:
            last = ended.is_set()
            request = _batch(folder, assignment, position)
            if request.chunks:
                position = (await send(push)(request)).position
            elif last:
                return
            with contextlib.suppress(asyncio.TimeoutError):
                await within(ended.wait(), PAUSE_S)


def _batch(folder: Path, assignment: Assignment, start: LogPosition) -> PushLogsRequest:
    request = PushLogsRequest(
        job_id=assignment.job_id, attempt_id=assignment.attempt_id, start=start
    )
    size, parts = 0, list[tuple[int, int, bytearray]]()
    origin = logfile.Position(assignment.attempt_number, start.segment, start.offset)
    for chunk, position in logfile.read(str(folder), origin):
        if not parts or parts[-1][:2] != chunk[:2]:
            parts.append((chunk.stream, chunk.rank, bytearray()))
        parts[-1][2].extend(chunk.data)
        request.end.segment, request.end.offset = position.segment, position.offset
        size += len(chunk.data)
        if size >= BATCH_BYTES or len(parts) >= BATCH_CHUNKS:
            break
    for stream, rank, data in parts:
        request.chunks.add(stream=stream, rank=rank, data=bytes(data))
    return request
