"""The pipe from the `muster run` that started this one, which carries lines of JSON."""

import asyncio
import contextlib
import json
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

# A scheduler that ends the job closes the pipe and sends its signal, in either order.
_SIGNAL_FOLLOWS_S = 1.0


class ParentPipe:
    def __init__(self) -> None:
        """Takes standard input, which the job must not read."""
        self._fd, self._buffer = os.dup(0), b""
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        # A person has repeated Ctrl-C at the terminal of the command that started this one.
        self.typed_again = False
        self._gone: list[tuple[int, str]] = []
        self._on_gone: Callable[[int, str], None] | None = None

    def report_gone_to(self, hear: Callable[[int, str], None]) -> None:
        """For node 0, which hears each other node's rank when what started that node exits."""
        self._on_gone = hear
        while self._gone:
            hear(*self._gone.pop(0))

    def next_line(self) -> bytes:
        while b"\n" not in self._buffer and (data := os.read(self._fd, 1 << 16)):
            self._buffer += data
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line

    @contextlib.contextmanager
    def held(
        self, is_ending: Callable[[], bool], suspend: Callable[[bool], None]
    ) -> Iterator[None]:
        loop, self._suspend = asyncio.get_running_loop(), suspend

        def fall() -> None:
            if not is_ending():
                os._exit(128 + signal.SIGKILL)  # as if killed with it: the shim ends the ranks

        def hear() -> None:
            if data := os.read(self._fd, 1 << 16):
                self._take(data)
            else:
                loop.remove_reader(self._fd)
                loop.call_later(_SIGNAL_FOLLOWS_S, fall)

        loop.add_reader(self._fd, hear)
        loop.call_soon(self._take, b"")
        try:
            yield
        finally:
            loop.remove_reader(self._fd)

    def _take(self, data: bytes) -> None:
        self._buffer += data
        while b"\n" in self._buffer:
            message: dict[str, Any] = json.loads(self.next_line())
            if "signal" in message:
                self.typed_again |= message["typed_again"]
                signal.raise_signal(message["signal"])
            elif "gone" in message:
                self._gone.append((message["gone"], message["why"]))
            elif message["suspended"]:
                # Nothing here could wake a stopped process, so it stands still in a read instead.
                self._suspend(True)
                line = self.next_line()
                self._buffer = line + b"\n" + self._buffer if line else b""
                self._suspend(False)
        if self._on_gone:
            self.report_gone_to(self._on_gone)
