"""The worker: reports what it has, and makes that match what it is told it should have."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from typing import cast

from muster_proto import service_pb2_grpc
from muster_proto.channels import grpc
from muster_proto.node_pb2 import Assignment
from muster_proto.service_pb2 import SyncRequest
from muster_worker.attempt import AttemptRunner, Settings
from muster_worker.claims import GpuClaims


class Worker:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._runners: dict[str, AttemptRunner] = {}
        self._claims: dict[str, GpuClaims] = {}
        self._changed = asyncio.Event()

    async def serve(self, channel: grpc.aio.Channel) -> None:
        """Work for the coordinator at the other end. Nothing is left running when this ends."""
        nodes = cast("service_pb2_grpc.NodesAsyncStub", service_pb2_grpc.NodesStub(channel))
        try:
            async for response in nodes.Sync(self._reports()):
                # A teardown that is cut short would leave processes behind.
                await _to_the_end(self._reconcile(response.assignments))
        finally:
            await _to_the_end(self._reconcile([]))

    def suspend(self, suspended: bool) -> None:
        for runner in self._runners.values():
            runner.suspend(suspended)

    async def _reports(self) -> AsyncIterator[SyncRequest]:
        while True:
            self._changed.clear()
            yield SyncRequest(
                node=self._settings.name,
                simulated=self._settings.hardware.simulated,
                attempts=[runner.status for runner in self._runners.values()],
            )
            await self._changed.wait()

    async def _reconcile(self, assignments: Sequence[Assignment]) -> None:
        # Old attempts go first: their GPUs stay claimed until their processes have gone.
        for attempt_id in set(self._runners) - {a.attempt_id for a in assignments}:
            await self._runners.pop(attempt_id).close()
        for job_id in set(self._claims) - {a.job_id for a in assignments}:
            self._claims.pop(job_id).hold(())
        for assignment in assignments:
            if runner := self._runners.get(assignment.attempt_id):
                runner.assign(assignment)
            else:
                gpu_claims = self._claims.setdefault(assignment.job_id, GpuClaims())
                self._runners[assignment.attempt_id] = AttemptRunner(
                    assignment, self._settings, gpu_claims, self._changed.set
                )


async def _to_the_end(work: Coroutine[None, None, None]) -> None:
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    finally:
        await task
