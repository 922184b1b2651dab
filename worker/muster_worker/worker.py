"""The worker: reports what it has, and makes that match what it is told it should have."""

import asyncio
from collections.abc import AsyncIterator, Sequence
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
        self._leaving = False

    async def serve(self, channel: grpc.aio.Channel) -> None:
        """Work for the coordinator at the other end. Nothing is left running when this ends."""
        nodes = cast("service_pb2_grpc.NodesAsyncStub", service_pb2_grpc.NodesStub(channel))
        try:
            async for response in nodes.Sync(self._reports()):
                await self._reconcile(response.assignments)
        finally:
            await self._reconcile([])

    def leave(self) -> None:
        """Make `serve` end its call cleanly, and return."""
        self._leaving = True
        self._changed.set()

    def suspend(self, suspended: bool) -> None:
        for runner in self._runners.values():
            runner.suspend(suspended)

    async def _reports(self) -> AsyncIterator[SyncRequest]:
        while not self._leaving:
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
