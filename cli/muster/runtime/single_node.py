"""A coordinator and a worker inside this process, joined by gRPC on a private socket."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from muster import places
from muster.errors import BadInput
from muster.runtime.foreground import Foreground
from muster.runtime.parent_pipe import ParentPipe
from muster.runtime.run_logs import RunLogs
from muster.runtime.this_node import Node
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.placement.one_node import OneNode
from muster_coordinator.server.coordinator import Clock, Context, Coordinator
from muster_coordinator.server.jobs_api import JobsApi
from muster_coordinator.server.nodes_api import NodesApi
from muster_proto import report_changes, service_pb2_grpc, specs
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.rpc import channels
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import CancelRequest, FollowRequest, SignalRequest, SubmitRequest
from muster_proto.util.files import FileError
from muster_worker.hardware import Hardware
from muster_worker.hardware.nvidia import Nvidia
from muster_worker.service.modes import LocalWorker
from muster_worker.settings import Settings

if TYPE_CHECKING:
    from muster_proto.service_pb2_grpc import JobsAsyncStub


def hardware_for(machine_file: Path | None, twin: str = "") -> Hardware:
    if machine_file is None:
        return Nvidia()
    from muster_worker.hardware.simulated import Simulated

    try:
        return Simulated(machine_file, twin)
    except FileError as error:
        raise BadInput(str(error)) from error


@contextlib.contextmanager
def run_settings(node: Node, hardware: Hardware) -> Iterator[Settings]:
    scratch = places.make_scratch()
    try:
        yield Settings(
            node.name, hardware, scratch, places.cache_folder(), allotment=node.allotment
        )
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Listener(Protocol):
    job_id: str
    # Where the output is kept.
    folder: Path | None

    def hear(self, report: Report, socket_path: str) -> None: ...


@dataclass(frozen=True)
class OwnCoordinator:
    jobs: "JobsAsyncStub"
    channel: grpc.aio.Channel
    socket_path: str

    async def submit(self, spec: JobSpec) -> None:
        await self.jobs.Submit(SubmitRequest(spec=spec))

    async def follow(self, listener: Listener, serving: "asyncio.Task[Any]") -> Report:
        """Returns the last report. `serving` is this node's worker."""

        async def read() -> Report:
            report, request = Report(), FollowRequest(job_id=listener.job_id, changes_only=True)
            async for response in self.jobs.Follow(request):
                report = report_changes.applied(report, response)
                listener.hear(report, self.socket_path)
            return report

        reading = asyncio.create_task(read())
        try:
            await asyncio.wait([reading, serving], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                serving.result()
                raise RuntimeError("the worker stopped before the job ended")
            return reading.result()
        finally:
            reading.cancel()


@contextlib.asynccontextmanager
async def own_coordinator(coordinator: Coordinator, scratch: Path) -> AsyncIterator[OwnCoordinator]:
    path = str(scratch / "socket")
    server = channels.private_server(path)
    service_pb2_grpc.add_JobsServicer_to_server(JobsApi(coordinator), server)
    service_pb2_grpc.add_NodesServicer_to_server(NodesApi(coordinator), server)
    await server.start()
    async with channels.private_channel(path) as channel:
        clock = asyncio.create_task(coordinator.keep_time())
        try:
            yield OwnCoordinator(
                cast("JobsAsyncStub", service_pb2_grpc.JobsStub(channel)), channel, path
            )
        finally:
            clock.cancel()
            await asyncio.wait([clock])
            await server.stop(grace=0.5)


class _LocalCoordinator(Coordinator):
    """Its socket is private, so a worker that calls can only be this process's own."""

    node: str

    async def caller(self, context: Context, kind: str) -> Identity:
        return Identity(kind, self.node) if kind == "node" else await super().caller(context, kind)


async def run_alone(
    spec: JobSpec, settings: Settings, listener: Listener, parent: ParentPipe | None = None
) -> Report:
    """A job on this node. When it returns, every process that was started for it has ended."""
    now, job_id, calls = Clock(), listener.job_id, list[Any]()
    cluster = OneNode(job_id, now())
    coordinator = _LocalCoordinator(cluster, RunLogs(listener.folder, cluster.jobs.find), now)
    coordinator.node, worker = settings.name, LocalWorker(settings, listener.folder)

    def send(number: int) -> None:
        if number in specs.ENDING_SIGNALS:
            calls.append(own.jobs.Cancel(CancelRequest(job_id=job_id, signal=number)))
        else:
            calls.append(own.jobs.Signal(SignalRequest(job_id=job_id, signal=number)))

    with Foreground(parent, scheduled=settings.allotment is not None) as foreground:
        async with own_coordinator(coordinator, settings.scratch) as own:
            serving = asyncio.create_task(worker.serve(own.channel))
            try:
                await own.submit(spec)
                foreground.suspend = worker.suspend
                foreground.send_to(send)
                return await own.follow(listener, serving)
            finally:
                foreground.send_to(lambda number: None)
                worker.leave()
                await asyncio.wait([serving])
                await worker.close()
