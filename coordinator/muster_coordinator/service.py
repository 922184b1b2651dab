"""The gRPC services, which give the cluster's state a clock and a network."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from muster_coordinator import lifecycle
from muster_coordinator.cluster import Cluster
from muster_coordinator.reports import report_of
from muster_proto import job_pb2, service_pb2_grpc, specs
from muster_proto import service_pb2 as api
from muster_proto.channels import grpc
from muster_proto.node_pb2 import Job

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

TICK_S = 0.25


class Coordinator(service_pb2_grpc.JobsServicer, service_pb2_grpc.NodesServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._changed = asyncio.Event()
        # Unix time that never jumps, so that setting the clock ends no job.
        self._epoch = time.time() - time.monotonic()

    def serve_on(self, server: grpc.aio.Server) -> None:
        service_pb2_grpc.add_JobsServicer_to_server(self, server)
        service_pb2_grpc.add_NodesServicer_to_server(self, server)

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._cluster.pass_time(self._now())
            self._announce()

    async def Submit(self, request: api.SubmitRequest, context: Context) -> api.SubmitResponse:
        job = self._cluster.submit(request.spec, self._now())
        self._announce()
        return api.SubmitResponse(job_id=job.info.id)

    async def Follow(
        self, request: api.FollowRequest, context: Context
    ) -> AsyncIterator[api.FollowResponse]:
        job = await self._job(request.job_id, context)
        async for report in self._changes(lambda: report_of(job)):
            yield api.FollowResponse(report=report)
            if specs.has_ended(report.job):
                return

    async def Cancel(self, request: api.CancelRequest, context: Context) -> api.CancelResponse:
        job = await self._job(request.job_id, context)
        lifecycle.cancel(job, request.signal or None, self._now())
        self._announce()
        return api.CancelResponse()

    async def Signal(self, request: api.SignalRequest, context: Context) -> api.SignalResponse:
        lifecycle.pass_signal(await self._job(request.job_id, context), request.signal)
        self._announce()
        return api.SignalResponse()

    async def Stacks(self, request: api.StacksRequest, context: Context) -> api.StacksResponse:
        job = await self._job(request.job_id, context)
        number = lifecycle.ask_for_stacks(job) if job.info.state == job_pb2.JOB_STATE_RUNNING else 0
        self._announce()
        while True:
            if job.info.state != job_pb2.JOB_STATE_RUNNING:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no rank is running")
            if (stacks := self._cluster.stacks(job, number)) is not None:
                return api.StacksResponse(stacks=stacks)
            await self._changed.wait()

    async def Sync(
        self, requests: AsyncIterator[api.SyncRequest], context: Context
    ) -> AsyncIterator[api.SyncResponse]:
        def hear(request: api.SyncRequest) -> None:
            self._cluster.hear(request, self._now())
            self._announce()

        async def listen() -> None:
            async for request in requests:
                hear(request)

        first = await anext(requests, None)
        if first is None:
            return
        hear(first)
        listener = asyncio.create_task(listen())
        listener.add_done_callback(lambda _: self._announce())
        try:
            async for assignments in self._changes(
                # A failure in a decision must end the call, not leave the job unwatched.
                lambda: (
                    listener.result() if listener.done() else self._cluster.assignments(first.node)
                )
            ):
                if assignments is None:
                    return
                yield api.SyncResponse(assignments=assignments)
        finally:
            listener.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await listener

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _changes(self, read: Callable[[], T]) -> AsyncIterator[T]:
        """What `read` gives now, and whenever that changes."""
        last: object = self
        while True:
            changed = self._changed
            if (current := read()) != last:
                yield current
                last = current
            await changed.wait()

    async def _job(self, job_id: str, context: Context) -> Job:
        if job_id not in self._cluster.jobs:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"there is no job {job_id!r}")
        return self._cluster.jobs[job_id]
