"""What every `muster run` has: a worker's settings and, on node 0, a coordinator of its own."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from muster import places
from muster.console.output import say
from muster.errors import BadInput
from muster.head_start import HeadStart
from muster.runtime.this_node import Node
from muster_coordinator.notices.job_notices import JobNotices
from muster_coordinator.server.coordinator import Coordinator
from muster_coordinator.server.jobs_api import JobsApi
from muster_coordinator.server.nodes_api import NodesApi
from muster_proto import report_changes, service_pb2_grpc
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.rpc import channels
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import FollowRequest, SubmitRequest
from muster_proto.specs import SHELL_MACHINE
from muster_proto.util.files import FileError
from muster_worker.hardware import Hardware
from muster_worker.hardware.nvidia import Nvidia
from muster_worker.settings import Settings
from muster_worker.shim.logfile import Chunk
from muster_worker.shim_process import Standby

if TYPE_CHECKING:
    from muster_proto.service_pb2_grpc import JobsAsyncStub

# A scheduler ends whatever outlives the command, so the last notice is waited for.
LAST_NOTICE_S = 20.0


def hardware_for(machine_file: Path | None, twin: str = "") -> Hardware:
    if os.environ.get(SHELL_MACHINE):
        path, nodes_twin = json.loads(os.environ[SHELL_MACHINE])
        if machine_file is None or machine_file.resolve() == Path(path):
            machine_file, twin = Path(path), nodes_twin
    if machine_file is None:
        return Nvidia()
    from muster_worker.hardware.simulated import Simulated

    try:
        return Simulated(machine_file, twin)
    except FileError as error:
        raise BadInput(str(error)) from error


class _Saying(logging.Handler):
    """What a daemon would warn of in its log, a run tells its user."""

    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextlib.contextmanager
def run_settings(
    node: Node, hardware: Hardware, started: HeadStart | None = None
) -> Iterator[Settings]:
    logging.getLogger("muster").addHandler(_Saying())
    started = started or HeadStart(places.make_scratch(), Standby())
    try:
        yield Settings(
            node.name,
            hardware,
            started.scratch,
            places.cache_folder(),
            allotment=node.allotment,
            standby=started.standby,
        )
    finally:
        started.close()


class Listener(Protocol):
    job_id: str
    # Where the output is kept.
    folder: Path | None

    def hear(self, report: Report, socket_path: str) -> None: ...

    def keep(self, attempt: int, chunk: Chunk) -> None: ...


@dataclass(frozen=True)
class OwnCoordinator:
    jobs: "JobsAsyncStub"
    channel: grpc.aio.Channel
    socket_path: str
    notices: JobNotices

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
            report = reading.result()
        finally:
            reading.cancel()
        notes = await self.notices.finish(LAST_NOTICE_S)
        if late := [note for note in notes if note not in report.findings]:
            report.findings.extend(late)
            listener.hear(report, self.socket_path)
        return report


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
                cast("JobsAsyncStub", service_pb2_grpc.JobsStub(channel)),
                channel,
                path,
                coordinator.notices,
            )
        finally:
            clock.cancel()
            await coordinator.notices.close()
            await asyncio.wait([clock])
            await server.stop(grace=0.5)
