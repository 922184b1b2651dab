"""The worker: reports what it has, and makes that match what it is told it should have."""

import abc
import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import cast

from muster_proto import service_pb2_grpc
from muster_proto.hardware_pb2 import Gpu, Machine
from muster_proto.node_pb2 import Assignment
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import (
    Ending,
    PushLogsRequest,
    PushLogsResponse,
    PushProfileRequest,
    PushProfileResponse,
    SyncRequest,
    SyncResponse,
)
from muster_worker.attempt import reconcile
from muster_worker.attempt.runner import AttemptRunner
from muster_worker.attempt.shells import Shells
from muster_worker.attempt.state import Attempt
from muster_worker.attempt.workspaces import Workspace
from muster_worker.preflight.claims import GpuClaims
from muster_worker.service.pace import Pace
from muster_worker.settings import Settings

PUSH_S = 20.0


class Worker(abc.ABC):
    """`modes` has its three kinds."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._runners: dict[str, AttemptRunner] = {}
        self._claims: dict[str, GpuClaims] = {}
        self._shells = Shells(settings)
        self._pace = Pace()
        self._connected = asyncio.Event()
        self._leaving = False
        self._signals: list[int] = []

    @abc.abstractmethod
    def _workspace(self) -> Workspace:
        """For a new attempt."""

    def _accept(self, orders: SyncResponse) -> list[Assignment]:
        return list(orders.assignments)

    def _machine(self) -> Machine:
        """What the coordinator knows of the node between surveys."""
        return Machine(simulated=self._settings.hardware.simulated)

    def _new_readings(self) -> list[Gpu]:
        return []

    async def _after_attempts(self) -> None:  # noqa: B027
        """Some attempts' processes have gone, and the coordinator is about to hear so."""

    async def serve(self, channel: grpc.aio.Channel) -> Ending | None:
        """Work for the coordinator at the other end, until the call ends. Attempts outlast it."""
        self._nodes = cast("service_pb2_grpc.NodesAsyncStub", service_pb2_grpc.NodesStub(channel))
        self._pace = Pace()  # an earlier call's reader may still wait on the old one
        call = self._nodes.Sync(self._reports(self._pace))
        try:
            async for response in call:
                self._connected.set()
                if response.HasField("ending"):
                    return response.ending
                self._pace.gaps = response.gaps
                await self._reconcile(self._accept(response))
        finally:
            self._connected.clear()
            call.cancel()
        return None

    def tell_of_signal(self, number: int) -> None:
        self._signals.append(number)
        self._pace.news()

    @property
    def is_stopping(self) -> bool:
        return any(runner.is_stopping for runner in self._runners.values())

    @property
    def progress(self) -> list[tuple[int, int]]:
        """Changes while any rank here goes on."""
        beats = (rank.heartbeat for r in self._runners.values() for rank in r.attempt.status.ranks)
        return [(beat.progress, beat.steps) for beat in beats]

    async def wind_down(self, grace_s: float) -> None:
        await asyncio.gather(*(runner.wind_down(grace_s) for runner in self._runners.values()))

    def leave(self) -> None:
        """Make `serve` end its call cleanly, and return."""
        self._leaving = True
        self._pace.news()

    async def close(self) -> None:
        for runner in self._runners.values():
            await runner.close()

    def suspend(self, suspended: bool) -> None:
        for runner in self._runners.values():
            runner.suspend(suspended)

    async def _reports(self, pace: Pace) -> AsyncIterator[SyncRequest]:
        sent = None
        while not self._leaving and pace is self._pace:
            machine = self._machine()
            statuses = [runner.attempt.status for runner in self._runners.values()]
            pace.sending(statuses)
            news, sent = None if machine == sent else machine, machine
            yield SyncRequest(
                node=self._settings.name,
                machine=news,
                attempts=statuses,
                signals=self._signals,
                readings=self._new_readings(),
                prepares_together=True,
            )
            await pace.until_due()

    async def _push(self, request: PushLogsRequest) -> PushLogsResponse:
        await self._connected.wait()
        return await self._nodes.PushLogs(request, timeout=PUSH_S)

    async def _push_profile(self, request: PushProfileRequest) -> PushProfileResponse:
        await self._connected.wait()
        return await self._nodes.PushProfile(request, timeout=PUSH_S)

    async def _reconcile(self, assignments: Sequence[Assignment]) -> None:
        # An attempt is reported, and keeps its GPUs, until its processes have gone.
        over = reconcile.unwanted(self._runners, assignments)
        for assignment in assignments:
            if runner := self._runners.get(assignment.attempt_id):
                runner.assign(assignment)
        await asyncio.gather(*(self._runners[attempt_id].close() for attempt_id in over))
        for job_id in set(self._claims) - {assignment.job_id for assignment in assignments}:
            self._claims.pop(job_id).hold(())
        if over:
            await self._after_attempts()
        for attempt_id in over:
            del self._runners[attempt_id]
            self._pace.news()
        for assignment in assignments:
            if assignment.attempt_id not in self._runners:
                self._begin(assignment, self._workspace())

    def _begin(self, assignment: Assignment, workspace: Workspace) -> AttemptRunner:
        gpu_claims = self._claims.setdefault(assignment.job_id, GpuClaims())
        attempt: Attempt = Attempt(
            assignment, self._report_now, lambda: self._pace.sample(attempt.status)
        )
        runner = AttemptRunner(
            attempt,
            self._settings,
            workspace,
            gpu_claims,
            self._push,
            self._shells,
            self._push_profile,
        )
        self._runners[assignment.attempt_id] = runner
        return runner

    def _report_now(self) -> None:
        self._pace.news()
