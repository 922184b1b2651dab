"""Passing the job's output on to the terminal and the log, as it comes."""

import contextlib
import fcntl
import os
import select
import termios
import threading
from typing import NamedTuple

from muster_worker.shim.logfile import Chunk, Writer
from muster_worker.shim.messages import Lost

TAIL_BYTES = 8 << 10  # of each stream


class _Source(NamedTuple):
    rank: int
    stream: int
    # Whose last words its end counts as.
    tail_rank: int


class Relay:
    """It has a thread, so that a terminal that does not read holds up the job but not teardown."""

    def __init__(self, log: Writer, echo: bool) -> None:
        self._log = log
        self._echo = {1, 2} if echo else set()
        self._sources: dict[int, _Source] = {}
        self._tails: dict[tuple[int, int], bytes] = {}
        self._copy: int | None = None
        self.copied_bytes = 0
        # By stream: what could not be echoed, and those that nobody reads any more.
        self.lost: dict[int, Lost] = {}
        self._unread: set[int] = set()
        self._finishing = False
        self._poller = select.epoll()
        self._wake_reader, self._wake_writer = os.pipe()
        self._poller.register(self._wake_reader, select.EPOLLIN)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def terminals(self) -> list[int]:
        return [stream for stream in self._echo if os.isatty(stream)]

    def start(self) -> None:
        self._thread.start()

    def add(self, fd: int, rank: int, stream: int, *, own_tail: bool = True) -> None:
        self._sources[fd] = _Source(rank, 1 if stream == 1 else 2, rank if own_tail else -1)
        self.resize()
        os.set_blocking(fd, False)
        self._poller.register(fd, select.EPOLLIN)

    def copy_to(self, pipe: int) -> None:
        """Write everything there too, and close it at the end."""
        self._copy = pipe

    def resize(self) -> None:
        """Give the ranks' terminals the size of the real one."""
        for stream in self.terminals():
            with contextlib.suppress(OSError):
                size = fcntl.ioctl(stream, termios.TIOCGWINSZ, bytes(8))
                for fd in [
                    fd for fd, source in list(self._sources.items()) if source.stream == stream
                ]:
                    fcntl.ioctl(fd, termios.TIOCSWINSZ, size)

    def finish(self, timeout_s: float) -> bool:
        """Whether all that was written has been passed on."""
        if not self._finishing:
            self._finishing = bool(os.write(self._wake_writer, b"."))
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def tails(self) -> dict[str, str]:
        tails: dict[str, str] = {}
        for (rank, _), data in sorted(self._tails.items()):
            lines = data.decode(errors="replace").rstrip("\n") + "\n"
            tails[str(rank)] = tails.get(str(rank), "") + lines
        return tails

    def _run(self) -> None:
        # Once woken, go on until nothing is left to read.
        while (ready := [fd for fd, _ in self._poller.poll()]) != [self._wake_reader]:
            for fd in ready:
                if fd in self._sources:
                    self._pass_on(fd)
        if self._copy is not None:
            os.close(self._copy)

    def _pass_on(self, fd: int) -> None:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""  # a terminal's way of saying that every writer has gone
        rank, stream, tail_rank = self._sources[fd]
        source = tail_rank, stream
        if data:
            self._tails[source] = (self._tails.get(source, b"") + data[-TAIL_BYTES:])[-TAIL_BYTES:]
            self._log.write(Chunk(stream, rank, data))
            if self._copy is not None:
                self.copied_bytes += len(data)
                _write(self._copy, data)  # the copier knows how much of it reached the file
            if stream in self._echo and stream not in self._unread:
                self._show(stream, data)
        # With its reader gone, as after `| head`, a rank gets EPIPE just as under torchrun.
        if not data or stream in self._unread:
            self._poller.unregister(fd)
            del self._sources[fd]
            os.close(fd)

    def _show(self, stream: int, data: bytes) -> None:
        left, error = _write(stream, data)
        if isinstance(error, BrokenPipeError):
            self._unread.add(stream)
        elif error:
            path = os.readlink(f"/proc/self/fd/{stream}")
            lost = self.lost.setdefault(
                stream, Lost(path=path, bytes=0, reason=str(error.strerror))
            )
            lost["bytes"] += left


def _write(fd: int, data: bytes) -> tuple[int, OSError | None]:
    """How many bytes were not written, and why."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])
        except OSError as error:
            return len(rest), error
    return 0, None
