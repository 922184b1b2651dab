"""The coordinator as a service: TLS, logins, health, reflection and metrics."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import json
import socket
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import prometheus_client
import psutil
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client.core import Metric

from muster_coordinator.auth import certificate, issuing
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.notices.node_notices import NodeNotices
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.server import metrics
from muster_coordinator.server.coordinator import Clock, Coordinator, log
from muster_coordinator.server.experiments_api import ExperimentsApi
from muster_coordinator.server.nodes_api import NodesApi
from muster_coordinator.server.service import Service
from muster_coordinator.server.sharing_api import SharingApi
from muster_coordinator.server.shells_api import ShellsApi
from muster_coordinator.storage import state_folder, store
from muster_proto import (
    service_pb2,
    service_pb2_grpc,
    sharing_pb2,
    sharing_pb2_grpc,
    shell_pb2,
    shell_pb2_grpc,
)
from muster_proto.rpc import tokens
from muster_proto.rpc.channels import SERVER_OPTIONS, grpc, let_calls_end
from muster_proto.rpc.sockets import peer_of


@dataclass(frozen=True)
class Options:
    state: Path
    host: str
    port: int
    # What tokens tell clients to call. By default, whatever `host` answers on.
    advertise: tuple[str, ...]
    metrics: tuple[str, int] | None
    node_timeout_s: float
    # Where users' notices may go, and where the administrators' do.
    notify_allow: AllowList
    notify: list[str] = field(repr=False)
    # How long a token from `muster login` holds. None is for ever.
    login_lasts_s: float | None = None


@contextlib.asynccontextmanager
async def serving(options: Options) -> AsyncIterator["asyncio.Task[None]"]:
    """Gives the task that keeps time. Raises OSError and StoreError."""
    database, now = state_folder.open_store(options.state), Clock()
    if not database.setting("certificate"):
        with database.transaction():
            for name, pem in zip(("key", "certificate"), certificate.make(), strict=True):
                database.save_setting(name, pem)
    cluster = SharedQueue(database, now(), options.node_timeout_s)
    logs = state_folder.open_logs(options.state, database)
    coordinator = Service(cluster, logs, now, options.notify_allow)

    server = grpc.aio.server(options=SERVER_OPTIONS)
    for_users = ExperimentsApi(coordinator, cluster)
    service_pb2_grpc.add_JobsServicer_to_server(for_users, server)
    service_pb2_grpc.add_ExperimentsServicer_to_server(for_users, server)
    service_pb2_grpc.add_NodesServicer_to_server(NodesApi(coordinator), server)
    shell_pb2_grpc.add_ShellsServicer_to_server(ShellsApi(coordinator), server)
    sharing_pb2_grpc.add_SharingServicer_to_server(SharingApi(coordinator, cluster), server)
    files = service_pb2.DESCRIPTOR, shell_pb2.DESCRIPTOR, sharing_pb2.DESCRIPTOR
    names = [service.full_name for file in files for service in file.services_by_name.values()]
    checker = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    for name in ("", *names):
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(
        [*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    port = _listen(server, options, database)
    addresses = options.advertise or [
        tokens.join_address(host, port) for host in _hosts(options.host)
    ]
    if database.setting("addresses") != (encoded := json.dumps(addresses).encode()):
        database.save_setting("addresses", encoded)
    # A full collection would walk every imported module, and hold up each call for 0.1 s.
    gc.freeze()
    # Reports renew much of what is kept, so even a young collection is slow, and finds little.
    gc.set_threshold(10_000)

    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(let_calls_end)
        stack.push_async_callback(coordinator.notices.close)
        coordinator.notices.resume()
        if options.notify:
            alarms = NodeNotices(
                database, coordinator.courier, options.notify, options.node_timeout_s
            )
            cluster.changes.subscribers.append(alarms.hear)
            stack.callback(asyncio.create_task(alarms.serve()).cancel)
        await server.start()
        stack.push_async_callback(server.stop, 0)
        for name in (tokens.login_socket(None), tokens.login_socket(port)):
            try:
                logins = await asyncio.start_unix_server(
                    lambda _, w: _log_in(database, w, options.login_lasts_s), name
                )
                stack.callback(logins.close)
            except OSError:
                log.warning(
                    "another coordinator takes logins here; use `muster login --port %d`", port
                )
        if options.metrics:
            _serve_metrics(coordinator, *options.metrics)
        clock = asyncio.create_task(coordinator.keep_time())
        stack.callback(clock.cancel)
        log.info("listening on %s, with %d open jobs", ", ".join(addresses), len(cluster.jobs))
        yield clock


def _listen(server: grpc.aio.Server, options: Options, database: store.Store) -> int:
    pair = database.setting("key") or b"", database.setting("certificate") or b""
    # Tokens hold the port, so one that was picked freely is kept.
    port = options.port or int(database.setting("port") or 0)
    address = tokens.join_address(options.host, port)
    try:
        port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError as error:
        problem = f"cannot listen on {address}: it is in use, or is not this machine's"
        raise OSError(errno.EADDRINUSE, problem) from error
    if database.setting("port") != str(port).encode():
        database.save_setting("port", str(port).encode())
    return port


def _hosts(listening_on: str) -> list[str]:
    if listening_on not in ("0.0.0.0", "::"):
        return [listening_on]
    # The name alone would not do: on Debian a host's own name means 127.0.1.1.
    own = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not name.startswith(("docker", "virbr", "br-"))
    ]
    outward = [address for address in own if not ipaddress.ip_address(address).is_loopback]
    return [*outward[:6], socket.gethostname(), "127.0.0.1"]


def _log_in(database: store.Store, writer: asyncio.StreamWriter, lasts_s: float | None) -> None:
    """The kernel says who is calling."""
    uid = peer_of(writer.get_extra_info("socket")).uid
    try:
        answer = issuing.login_token(database, uid, lasts_s).encode()
    except KeyError:
        answer = f"error: uid {uid} has no account"
    except store.StoreError as error:
        answer = f"error: {error}"
    writer.write(answer.encode())
    writer.close()


def _serve_metrics(coordinator: Coordinator, host: str, port: int) -> None:
    loop, counts = asyncio.get_running_loop(), metrics.EventCounts()
    coordinator.cluster.changes.subscribers.append(counts.add)

    async def snapshot() -> list[Metric]:
        return [*counts.collect(), *metrics.collect(coordinator)]

    class Collector(prometheus_client.registry.Collector):
        def collect(self) -> Iterable[Metric]:
            # The HTTP server has threads, and the cluster's state belongs to the loop.
            return asyncio.run_coroutine_threadsafe(snapshot(), loop).result(10)

    registry = prometheus_client.CollectorRegistry(auto_describe=False)
    registry.register(Collector())
    prometheus_client.ProcessCollector(registry=registry)
    try:
        prometheus_client.start_http_server(port, host, registry)
    except OSError as error:
        raise OSError(
            error.errno, f"cannot serve metrics on {host}:{port}: {error.strerror}"
        ) from error
