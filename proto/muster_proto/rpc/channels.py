"""gRPC options for every channel and server."""

import asyncio
import os

# gRPC's fork handlers crash a share of the children started while a call is active. They are
# only needed to use gRPC after a fork, which Muster never does. Read when grpc is imported.
_defaults = {"GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "ERROR"}
_added = {name: value for name, value in _defaults.items() if name not in os.environ}
os.environ.update(_added)

import grpc as grpc  # noqa: E402 (others import it from here, so that this comes first)

MAX_MESSAGE_BYTES = 16 << 20

CHANNEL_OPTIONS = (
    # https_proxy would divert even loopback calls.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Without pings, a stream across a partition would wait for ever. The server allows them below.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A node's orders hold the spec of each job that it is preparing. The coordinator is trusted.
    ("grpc.max_receive_message_length", -1),
)
SERVER_OPTIONS = (
    # Two servers would otherwise share one port in silence.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
# No pings, which a suspended run would seem not to answer.
PRIVATE_OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 2**31 - 1),
)


def private_channel(socket_path: str) -> grpc.aio.Channel:
    """A channel over a Unix socket, which its folder's permissions protect."""
    return grpc.aio.insecure_channel(f"unix:{socket_path}", PRIVATE_OPTIONS)


def private_server(socket_path: str) -> grpc.aio.Server:
    server = grpc.aio.server(options=PRIVATE_OPTIONS)
    server.add_insecure_port(f"unix:{socket_path}")
    return server


async def let_calls_end(timeout_s: float = 2) -> None:
    """gRPC prints a traceback for each call that is still unwinding when the loop closes."""
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=timeout_s)


def users_environment() -> dict[str, str]:
    """This process's environment without what was added above, which jobs must not inherit."""
    return {name: value for name, value in os.environ.items() if name not in _added}
