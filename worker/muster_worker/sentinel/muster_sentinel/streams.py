"""Under --exec, giving a rank output streams of its own, so that the log knows whose a line is."""

from __future__ import annotations

import array
import fcntl
import os
import socket
import termios

from . import FOLDER, STREAMS, STREAMS_SOCKET

_taken_by = 0


def take_own(rank: int) -> None:
    """Streams that the job has redirected stay as they are, and so do all if anything fails."""
    global _taken_by
    if _taken_by == os.getpid():
        return
    _taken_by = os.getpid()
    shared = os.environ[STREAMS].split()
    streams = {fd: shared.index(_identity(fd)) + 1 for fd in (1, 2) if _identity(fd) in shared}
    ends = {stream: _open_like(fd) for stream, fd in {s: fd for fd, s in streams.items()}.items()}
    try:
        _hand_over(rank, {stream: reader for stream, (reader, _) in ends.items()})
        for fd, stream in streams.items():
            os.dup2(ends[stream][1], fd)
            shared[stream - 1] = _identity(fd)
        os.environ[STREAMS] = " ".join(shared)  # for the ranks that this one starts
    finally:
        for pair in ends.values():
            for fd in pair:
                os.close(fd)


def _identity(fd: int) -> str:
    status = os.fstat(fd)
    return f"{status.st_dev}:{status.st_ino}"


def _open_like(fd: int) -> tuple[int, int]:
    if not os.isatty(fd):
        return os.pipe()
    reader, writer = os.openpty()
    termios.tcsetattr(writer, termios.TCSANOW, termios.tcgetattr(fd))
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


def _hand_over(rank: int, readers: dict[int, int]) -> None:
    # The folder's own path may be too long for a socket's address.
    folder = os.open(os.path.dirname(os.environ[FOLDER]), os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendmsg(
                [" ".join(map(str, [rank, *readers])).encode()],
                [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", readers.values()))],
                socket.MSG_DONTWAIT,
                f"/proc/self/fd/{folder}/{STREAMS_SOCKET}",
            )
    finally:
        os.close(folder)
