"""When an upload waits for the coordinator, and when it gives up."""

import asyncio

import pytest

from muster_proto.node_pb2 import Assignment
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import PushLogsResponse
from muster_worker.attempt import log_upload
from muster_worker.attempt.state import Attempt
from muster_worker.shim import logfile


@pytest.mark.parametrize(
    ("code", "cancels", "lost"),
    [("INTERNAL", 0, []), ("UNAVAILABLE", 1, []), ("INTERNAL", 2, [6]), ("NOT_FOUND", 0, [6])],
)
def test_output_is_waited_for_or_reported(tmp_path, monkeypatch, code, cancels, lost):
    monkeypatch.setattr(log_upload, "RETRY_S", 0)
    logfile.Writer(str(tmp_path), 1).write(logfile.Chunk(1, 0, b"hello\n"))
    attempt, calls = Attempt(Assignment(attempt_number=1), lambda: None, lambda: None), []

    async def push(request):
        calls.append(request)
        if len(calls) <= cancels:
            attempt.assignment.stop.grace_s = 30 if len(calls) == 1 else 0
        if len(calls) < 5:
            raise grpc.aio.AioRpcError(grpc.StatusCode[code], None, None, "the disk is full")
        return PushLogsResponse(position=request.end)

    async def finish():
        return await log_upload.Upload(tmp_path, attempt, push).finish()

    assert [each.bytes for each in asyncio.run(finish())] == lost
    assert lost or (len(calls), calls[-1].chunks[0].data) == (5, b"hello\n")
