"""Lines of JSON, with file descriptors, over a Unix socket."""

from __future__ import annotations

import array
import json
import os
import socket
import threading
from typing import TYPE_CHECKING, Any, Mapping, Sequence

if TYPE_CHECKING:  # making these types would be a tenth of a program's start
    from .messages import Phase

MAX_LINE_BYTES = 16 << 20
_MAX_FDS = 250


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = b""
        self._fds: list[int] = []
        self._sending = threading.Lock()

    @classmethod
    def inherited(cls, fd: int) -> Channel:
        os.set_inheritable(fd, False)
        return cls(socket.socket(fileno=fd))

    def send(self, message: Mapping[str, Any], fds: Sequence[int] = ()) -> None:
        data = json.dumps(dict(message, fds=len(fds))).encode() + b"\n"
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
        with self._sending:
            sent = self.socket.sendmsg([data], rights)
            if sent < len(data):
                self.socket.sendall(data[sent:])

    def read(self) -> bool:
        """Take in what has arrived, waiting if nothing has. False once the other end has gone."""
        try:
            space = socket.CMSG_SPACE(_MAX_FDS * 4)
            data, rights, _, _ = self.socket.recvmsg(1 << 16, space, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            return False
        for _, _, packed in rights:
            self._fds += array.array("i", packed[: len(packed) // 4 * 4])
        self._buffer += data
        return bool(data) and len(self._buffer) <= MAX_LINE_BYTES

    def take(self) -> dict[str, Any] | None:
        """The next whole message. Its key "fds" lists the descriptors that came with it."""
        line, newline, rest = self._buffer.partition(b"\n")
        if not newline:
            return None
        self._buffer = rest
        message: dict[str, Any] = json.loads(line)
        count = message["fds"]
        message["fds"], self._fds = self._fds[:count], self._fds[count:]
        return message

    def receive(self) -> dict[str, Any]:
        while True:
            message = self.take()
            if message is not None:
                return message
            if not self.read():
                raise SystemExit(1)


def take_order(channel: Channel) -> dict[str, Any]:
    """Wait for the order, and put its variables in place. None removes one."""
    order = channel.receive()
    for name, value in order["env"].items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if order.get("python_path"):
        path = order["python_path"], os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    return order


def begin_phase(channel: Channel, name: str, allow_s: float | None, rank: int = 0) -> None:
    """Tell the worker what may take how long."""
    phase: Phase = {"event": "phase", "rank": rank, "name": name, "allow_s": allow_s}
    channel.send(phase)
