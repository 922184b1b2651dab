"""Plain sockets, as the command and both daemons use them."""

import socket
import struct
from typing import NamedTuple


class Peer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    """Who the kernel says is at the other end of a Unix socket."""
    return Peer(
        *struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    )


def listen_everywhere(port: int) -> socket.socket:
    """On every IPv4 and IPv6 address, as torchrun's store does."""
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server(("", port), family=family, dualstack_ipv6=dual)
