"""A coordinator and a worker inside this process, joined by gRPC on a private socket."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from muster import places
from muster.errors import BadInput
from muster_coordinator.cluster import Cluster
from muster_coordinator.jobs_api import JobsApi
from muster_coordinator.logs import Logs
from muster_coordinator.nodes_api import NodesApi
from muster_coordinator.service import Clock, Coordinator
from muster_coordinator.store import Store
from muster_proto import channels, service_pb2_grpc
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.service_pb2 import FollowRequest, SubmitRequest
from muster_proto.yaml_file import FileError
from muster_worker.hardware import Hardware
from muster_worker.hardware.nvidia import Nvidia
from muster_worker.settings import Settings
from muster_worker.worker import Worker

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
def scratch_folder() -> Iterator[Path]:
    scratch = places.make_scratch()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@dataclass(frozen=True)
class LocalCluster:
    jobs: "JobsAsyncStub"
    worker: Worker
    socket_path: str
    serving: "asyncio.Task[None]"

    async def submit(self, spec: JobSpec) -> str:
        return (await self.jobs.Submit(SubmitRequest(spec=spec))).job_id

    async def follow(self, job_id: str, on_report: Callable[[Report], None]) -> Report:
        """Returns the last report."""

        async def read() -> Report:
            async for response in self.jobs.Follow(FollowRequest(job_id=job_id)):
                on_report(response.report)
            return response.report

        reading = asyncio.create_task(read())
        try:
            await asyncio.wait([reading, self.serving], return_when=asyncio.FIRST_COMPLETED)
            if not reading.done():
                self.serving.result()
                raise RuntimeError("the worker stopped before the job ended")
            return reading.result()
        finally:
            reading.cancel()


@contextlib.asynccontextmanager
async def local_cluster(
    job_id: str, hardware: Hardware, scratch: Path, logs: Path
) -> AsyncIterator[LocalCluster]:
    """For one job. When the block ends, so has every process that was started for it."""
    path = str(scratch / "socket")
    now = Clock()
    coordinator = Coordinator(Cluster(Store(), now(), solo_id=job_id), Logs(), now, private=True)
    server = channels.private_server(path)
    service_pb2_grpc.add_JobsServicer_to_server(JobsApi(coordinator), server)
    service_pb2_grpc.add_NodesServicer_to_server(NodesApi(coordinator), server)
    await server.start()
    worker = Worker(Settings(places.host_name(), hardware, scratch, places.cache_folder(), logs))
    async with channels.private_channel(path) as channel:
        serving = asyncio.create_task(worker.serve(channel))
        clock = asyncio.create_task(coordinator.keep_time())
        try:
            yield LocalCluster(
                cast("JobsAsyncStub", service_pb2_grpc.JobsStub(channel)), worker, path, serving
            )
        finally:
            worker.leave()
            clock.cancel()
            await asyncio.wait([serving, clock])
            await worker.close()
            await server.stop(grace=0.5)
