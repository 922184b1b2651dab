"""This node's addresses, and testing which of the nodes' addresses really reach each other."""

import asyncio
import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Container, Sequence

from muster_proto.hardware_pb2 import Interface
from muster_proto.node_pb2 import Contact, Reached
from muster_proto.rpc.sockets import listen_everywhere
from muster_proto.util.timeouts import within
from muster_worker.preflight.cache import BOOT_ID, digest

CALL_S = 3.0


def interfaces() -> list[Interface]:
    """Each one's first IPv4 address, which is the one that Gloo and NCCL take."""
    import psutil  # a job on one node never pays for the import

    states, found = psutil.net_if_stats(), []
    for name, entries in psutil.net_if_addrs().items():
        address = next((e.address for e in entries if e.family == socket.AF_INET), None)
        if (
            address
            and name in states
            and states[name].isup
            and not ipaddress.ip_address(address).is_loopback
        ):
            found.append(Interface(name=name, address=address, speed_mbps=states[name].speed))
    return found


def resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def is_own(address: str) -> bool:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with contextlib.suppress(OSError), socket.socket(family) as trial:
        trial.bind((address, 0))
        return True
    return False


async def listen(node: str, env: Container[str]) -> tuple[asyncio.Server, Contact]:
    greeting = secrets.token_hex(16)

    def greet(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(greeting.encode())
        writer.close()

    server = await asyncio.start_server(greet, "0.0.0.0", 0)
    stack = digest(BOOT_ID.read_text(), os.stat("/proc/self/ns/net").st_ino)
    port = server.sockets[0].getsockname()[1]
    contact = Contact(node=node, interfaces=interfaces(), port=port, greeting=greeting)
    contact.network = stack
    contact.own_variables.extend(
        n for n in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") if n in env
    )
    return server, contact


async def reach(peers: Sequence[Contact]) -> list[Reached]:
    paths = [(peer, interface.address) for peer in peers for interface in peer.interfaces]
    answers = await asyncio.gather(*(_greeting_at(address, peer.port) for peer, address in paths))
    return [
        Reached(node=peer.node, address=address)
        for (peer, address), answer in zip(paths, answers, strict=True)
        if answer == peer.greeting.encode()
    ]


async def _greeting_at(address: str, port: int) -> bytes:
    async def call() -> bytes:
        reader, writer = await asyncio.open_connection(address, port)
        with contextlib.closing(writer):
            return await reader.readexactly(32)

    try:
        return await within(call(), CALL_S)
    except (OSError, EOFError, asyncio.TimeoutError):
        return b""


def beacon() -> socket.socket:
    """A port for the shim, by which the coordinator tells a dead worker from a dead node."""
    return listen_everywhere(0)
