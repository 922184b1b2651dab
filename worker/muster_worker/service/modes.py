"""The three kinds of worker. Whoever starts one chooses its kind, and nothing asks again."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from muster_proto.hardware_pb2 import Gpu, Machine
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import Ending, ReadSnapshotRequest, SnapshotPart, SyncResponse
from muster_worker.attempt import launch_records, order_checks, unpacking
from muster_worker.attempt.workspaces import RunWorkspace, ServiceWorkspace, Workspace
from muster_worker.observe import recording
from muster_worker.service.idle_checks import IdleChecks
from muster_worker.service.readings import Readings
from muster_worker.service.worker import Worker
from muster_worker.settings import Settings
from muster_worker.shim import cgroup

log = logging.getLogger("muster")


class LocalWorker(Worker):
    """For a `muster run` on one node, whose coordinator is in the same process."""

    def __init__(self, settings: Settings, run_folder: Path | None) -> None:
        super().__init__(settings)
        self._run_folder = run_folder

    def _workspace(self) -> Workspace:
        # Only this worker sees all ranks, and writes as their owner.
        path = os.environ.get(recording.VARIABLE)
        return RunWorkspace(self._settings, self._run_folder, Path(path) if path else None)


class MemberWorker(Worker):
    """For one node of a `muster run` on several. It runs its own command, whatever node 0 sends.

    `serve` raises NotAPlan.
    """

    def __init__(self, settings: Settings, spec: JobSpec) -> None:
        super().__init__(settings)
        self._spec = spec

    def _workspace(self) -> Workspace:
        return RunWorkspace(self._settings)

    def _accept(self, orders: SyncResponse) -> list[Assignment]:
        return [order_checks.checked(order, self._spec) for order in orders.assignments]


class ServiceWorker(Worker):
    """For a cluster's node. It runs anyone's jobs, which outlive it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.idle_checks = IdleChecks(settings, lambda: not self._runners, self._report_now)
        self._readings = Readings(settings.hardware)
        try:
            cgroup.move_to_leaf()
        except OSError as error:
            log.warning("the worker cannot move to a cgroup of its own: %s", error)

    def adopt(self) -> int:
        """Take over what earlier workers launched. Returns how many attempts that is."""
        for folder in self._settings.scratch.iterdir():
            if record := launch_records.read(folder):
                workspace = ServiceWorkspace(self._settings, folder)
                self._begin(record.assignment, workspace).adopt(folder, record)
            else:
                unpacking.clear(folder)
                shutil.rmtree(folder, ignore_errors=True)
        return len(self._runners)

    async def serve(self, channel: grpc.aio.Channel) -> Ending | None:
        def launched() -> dict[str, Assignment]:
            return {key: r.attempt.assignment for key, r in self._runners.items() if r.has_launched}

        shells = asyncio.create_task(self._shells.serve(channel, launched))
        try:
            return await super().serve(channel)
        finally:
            shells.cancel()

    async def close(self) -> None:
        self._readings.want(False)
        await self._shells.close()
        for runner in self._runners.values():
            await (runner.let_go() if runner.has_launched else runner.close())

    def _workspace(self) -> Workspace:
        return ServiceWorkspace(self._settings, fetch=self._fetch)

    async def _fetch(self, assignment: Assignment) -> AsyncIterator[SnapshotPart]:
        await self._connected.wait()
        try:
            async for part in self._nodes.FetchSnapshot(
                ReadSnapshotRequest(job_id=assignment.job_id)
            ):
                yield part
        except grpc.aio.AioRpcError as error:
            raise OSError(f"it cannot fetch the snapshot: {error.details()}") from error

    def _accept(self, orders: SyncResponse) -> list[Assignment]:
        self.idle_checks.hear(orders)
        self._readings.want(orders.wants_readings)
        return list(orders.assignments)

    def _machine(self) -> Machine:
        return self.idle_checks.machine

    def _new_readings(self) -> list[Gpu]:
        return self._readings.take()

    async def _after_attempts(self) -> None:
        await self.idle_checks.refresh()
