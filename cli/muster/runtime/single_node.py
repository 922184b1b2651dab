"""A run on one node: a coordinator and a worker in this process, joined by a private socket."""

import asyncio
from typing import Any

from muster.runtime.foreground import Foreground
from muster.runtime.hosting import Listener, own_coordinator
from muster.runtime.parent_pipe import ParentPipe
from muster.runtime.run_logs import RunLogs
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.placement.one_node import OneNode
from muster_coordinator.server.coordinator import Clock, Context, Coordinator
from muster_proto import specs
from muster_proto.job_pb2 import JobSpec, Report
from muster_proto.service_pb2 import CancelRequest, SignalRequest
from muster_worker.service.modes import LocalWorker
from muster_worker.settings import Settings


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
    coordinator = _LocalCoordinator(cluster, RunLogs(listener.keep, cluster.jobs.find), now)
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
