"""The service for workers. A node's credential reaches only that node's work."""

import asyncio
import contextlib
import time
import urllib.parse
from collections.abc import AsyncIterator

from muster_coordinator.auth import credentials
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.scheduling.admission import NotFound, Refused
from muster_coordinator.server.coordinator import Context, Coordinator
from muster_coordinator.server.newest_reports import hear_newest
from muster_coordinator.storage.snapshots import Snapshots
from muster_coordinator.storage.store import StoreError
from muster_proto import service_pb2 as api
from muster_proto import service_pb2_grpc, snapshots
from muster_proto.hardware_pb2 import Machine
from muster_proto.rpc.channels import grpc


class NodesApi(service_pb2_grpc.NodesServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._cluster = coordinator, coordinator.cluster
        # Each node's newest call. An older one may linger after a partition.
        self._listeners: dict[str, asyncio.Task[None]] = {}
        self._turn = asyncio.Lock()

    async def Join(self, request: api.JoinRequest, context: Context) -> api.JoinResponse:
        store, now = self._cluster.store, time.time()
        async with self._coordinator.request(context):
            await self._coordinator.caller(context, "join")
            node = Identity("node", request.node)
            if not credentials.NAME.fullmatch(request.node) or len(request.secret) < 32:
                raise Refused("a node's name is letters, digits, dots, dashes and underscores")
            if credentials.identify(store, request.secret, now) != node:
                if any(token[1:3] == node[:2] for token in credentials.listed(store, now)):
                    raise Refused(
                        f"a node called {node.name} has joined already; choose another --name, or "
                        f"revoke that one with `muster token revoke node:{node.name}`"
                    )
                credentials.admit(store, node, request.secret, now)
        return api.JoinResponse()

    async def Meet(self, request: api.MeetRequest, context: Context) -> api.MeetResponse:
        await context.abort(grpc.StatusCode.NOT_FOUND, "it is a cluster's coordinator")

    async def Sync(
        self, requests: AsyncIterator[api.SyncRequest], context: Context
    ) -> AsyncIterator[api.SyncResponse]:
        coordinator, cluster = self._coordinator, self._cluster
        identity = await coordinator.caller(context, "node")
        first = await anext(requests, None)
        if first is None:
            return
        name, address = identity.name or first.node, _host_of(context.peer())
        with coordinator.surviving():
            cluster.hear(name, first, coordinator.now(), address)
        coordinator.settle()

        machine: Machine | None = first.machine

        def hear(request: api.SyncRequest) -> None:
            nonlocal machine
            if machine and not request.HasField("machine"):
                request.machine.CopyFrom(machine)  # it is sent once, and was not recorded
            machine = request.machine if request.HasField("machine") else None
            with coordinator.surviving():
                cluster.hear(name, request, coordinator.now(), address)
                machine = None
            coordinator.settle()

        if older := self._listeners.get(name):
            older.cancel()
        listener = asyncio.create_task(hear_newest(requests, self._turn, hear))
        self._listeners[name] = listener
        listener.add_done_callback(lambda _: coordinator.wake(f"node {name}"))

        def read() -> api.SyncResponse | None:
            return None if listener.done() or name not in cluster.nodes else cluster.orders(name)

        try:
            async for response in coordinator.changes(f"node {name}", read, context, "node"):
                if response is None:
                    return
                yield response
        finally:
            if self._listeners[name] is listener:
                cluster.nodes.disconnect(name)
            listener.cancel()
            # A failure in a decision must end the call, and not leave the job unwatched.
            with contextlib.suppress(asyncio.CancelledError, grpc.aio.BaseError):
                await listener

    async def PushLogs(
        self, request: api.PushLogsRequest, context: Context
    ) -> api.PushLogsResponse:
        async with self._coordinator.request(context):
            node = self._cluster.nodes.get((await self._coordinator.caller(context, "node")).name)
            job = node.jobs.get(request.job_id) if node else None
            if node is None or job is None or job.attempts[-1].id != request.attempt_id:
                raise NotFound("this node has no such attempt")
            try:
                position = self._coordinator.logs.append(node.name, request)
            except StoreError as error:
                # The one status for which every release of the worker keeps the output.
                self._coordinator.complain(error)
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            if position == request.end:
                live = self._cluster.jobs.placed[request.job_id].live
                live.hear_output(node.name, request, self._coordinator.now())
            self._cluster.changes.jobs.add(request.job_id)
        return api.PushLogsResponse(position=position)

    async def PushProfile(
        self, request: api.PushProfileRequest, context: Context
    ) -> api.PushProfileResponse:
        async with self._coordinator.request(context):
            node = await self._coordinator.caller(context, "node")
            await self._coordinator.profiles.hear(node.name, request)
        return api.PushProfileResponse(now_us=int(self._coordinator.now() * 1e6))

    async def FetchSnapshot(
        self, request: api.ReadSnapshotRequest, context: Context
    ) -> AsyncIterator[api.SnapshotPart]:
        async with self._coordinator.request(context):
            node = self._cluster.nodes.get((await self._coordinator.caller(context, "node")).name)
            if (job := node.jobs.get(request.job_id) if node else None) is None:
                raise NotFound("this node has no such job")
            kept = Snapshots(self._cluster.store)
            if (manifest := kept.manifest(job.info.owner, job.spec.code.snapshot)) is None:
                raise NotFound("the job has no snapshot")
            yield api.SnapshotPart(manifest=manifest)
            for batch in kept.read(job.info.owner, snapshots.blocks_of(manifest)):
                yield api.SnapshotPart(blocks=batch)


def _host_of(peer: str) -> str:
    """gRPC writes "ipv4:10.0.0.5:4711" or "ipv6:[::1]:4711", with escapes."""
    scheme, _, address = urllib.parse.unquote(peer).partition(":")
    return address.rpartition(":")[0].strip("[]") if scheme in ("ipv4", "ipv6") else ""
