"""How the nodes of one `muster run` come to trust each other, and notice a loss."""

import asyncio
import contextlib
import hmac
import socket
from collections.abc import Callable
from typing import Literal

SECRET = "MUSTER_SECRET"
LOST_AFTER_S = 30
TAG_BYTES = 32
# A node sends it on its lifeline, one at a time, and node 0 sends it back.
PING = b"?"


def proof(secret: bytes, role: Literal["node", "host"], fingerprint: str, nonce: bytes) -> bytes:
    """Bound to the certificate that this end sees, so that nobody in between can pass it on."""
    return hmac.digest(secret, f"{role} {fingerprint} ".encode() + nonce, "sha256")


def tag(bearer: str) -> bytes:
    """What a node opens its lifeline with, which is not encrypted."""
    return hmac.digest(bearer.encode(), b"lifeline", "sha256")


async def hold_lifeline(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    hear: Callable[[], object],
) -> bool:
    """True once the other end has closed it; False once its host is silent for LOST_AFTER_S.

    The kernel answers keepalives for a suspended process, which would not answer gRPC's pings.
    `hear` is called for each PING, which only a running process sends.
    """
    with contextlib.closing(writer):
        try:
            line = writer.get_extra_info("socket")
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2)
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, LOST_AFTER_S * 1000)
            while await reader.read(1):
                hear()
        except OSError as error:
            return isinstance(error, ConnectionError)
        return True
