"""Under --exec, taking the streams that ranks open for themselves."""

import contextlib
import os
import socket
from pathlib import Path

from muster_worker.sentinel.muster_sentinel import STREAMS_SOCKET
from muster_worker.shim.messages import Account
from muster_worker.shim.output import Relay


def listen(folder: Path, account: Account | None) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.setblocking(False)
    place = os.open(folder, os.O_PATH)  # its own path may be too long for a socket's address
    listener.bind(f"/proc/self/fd/{place}/{STREAMS_SOCKET}")
    os.close(place)
    (folder / STREAMS_SOCKET).chmod(0o600)
    if account:
        os.chown(folder / STREAMS_SOCKET, account["uid"], account["gid"])
    return listener


def take(listener: socket.socket, relay: Relay) -> None:
    """Each message is a rank and its streams' numbers. The job can send anything else, too."""
    with contextlib.suppress(OSError, ValueError):
        while True:
            words, fds, _, _ = socket.recv_fds(listener, 32, 2)
            rank, *streams = map(int, words.split())
            for fd, stream in zip(fds, streams, strict=True):
                relay.add(fd, rank if 0 <= rank < 2**31 else -1, stream, own_tail=False)
