"""The user's end of a shell: this process's own three streams."""

import contextlib
import os
import queue
import select
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from muster.console import streams
from muster.errors import HungUp
from muster_proto import shell_pb2 as api
from muster_proto.util.text import printable

T = TypeVar("T")

HEARTBEAT_S = 1.0
# Looking, in place of a handler for SIGWINCH, also works outside the main thread.
RESIZE_S = 0.1


class LocalTerminal:
    def __init__(self) -> None:
        self._is_terminal = os.isatty(0) and os.isatty(1)
        self._attached, self._closed = threading.Event(), threading.Event()
        self._changing = threading.Lock()
        self._settings: list[Any] | None = None

    def options(self, command: Sequence[str]) -> api.TerminalOptions:
        return api.TerminalOptions(
            command=map(os.fsencode, command),
            size=self._size(),
            type=printable(os.environ.get("TERM", "")),
        )

    def requests(self, request: api.ShellRequest) -> Iterator[api.OpenRequest]:
        """Until `close`. Nothing is read before the shell is there."""
        yield api.OpenRequest(request=request)
        while not (self._attached.wait(HEARTBEAT_S) or self._closed.is_set()):
            yield api.OpenRequest()
        size, inputs, beat_at = request.terminal.size, [0], time.monotonic()
        while not self._closed.is_set():
            ready = select.select(inputs, [], [], RESIZE_S)[0]
            if (now := self._size()) and now != size:
                yield api.OpenRequest(input=api.TerminalInput(size=(size := now)))
            if ready and not self._closed.is_set():
                if data := _read():
                    yield api.OpenRequest(input=api.TerminalInput(data=data))
                elif self._is_terminal:
                    return  # it has been hung up
                else:
                    inputs = []
                    yield api.OpenRequest(input=api.TerminalInput(end_of_file=True))
            if time.monotonic() - beat_at >= HEARTBEAT_S:
                beat_at = time.monotonic()
                yield api.OpenRequest()

    def show(self, responses: Iterator[api.OpenResponse]) -> int | None:
        """The exit code, or None if there never was a terminal."""
        if (opened := next(responses, None)) is None:
            return None
        self._attach()
        for response in responses:
            streams.write(2 if response.output.stream == 2 else 1, response.output.data)
            if response.output.error:
                raise HungUp(f"the shell on {opened.node} failed: {response.output.error}")
            if response.output.HasField("exit_code"):
                return response.output.exit_code
        return None

    def close(self) -> None:
        with self._changing:
            self._closed.set()
            if self._settings:
                with contextlib.suppress(termios.error):
                    termios.tcsetattr(0, termios.TCSANOW, self._settings)

    def _attach(self) -> None:
        """From now on every key, Ctrl-C too, is for the node's terminal."""
        with self._changing, contextlib.suppress(termios.error):  # a hang-up ends `requests`
            if self._is_terminal and not self._closed.is_set():
                self._settings = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSANOW)  # which keeps what was typed ahead
        self._attached.set()

    def _size(self) -> api.WindowSize | None:
        with contextlib.suppress(OSError):
            if self._is_terminal:
                columns, rows = os.get_terminal_size(0)
                return api.WindowSize(rows=rows, columns=columns)
        return None


def _read() -> bytes:
    try:
        return os.read(0, 1 << 16)
    except OSError:  # as under nohup, which opens it for writing
        return b""


def apart_from_signals(work: Callable[[], T]) -> T:
    """In a thread, since a signal handler's exception can leave one of gRPC's locks held."""
    outcomes: queue.SimpleQueue[tuple[T] | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcomes.put((work(),))
        except Exception as error:
            outcomes.put(error)

    threading.Thread(target=run, daemon=True).start()
    while True:
        # A signal that another thread takes does not end a wait.
        with contextlib.suppress(queue.Empty):
            if isinstance(outcome := outcomes.get(timeout=RESIZE_S), Exception):
                raise outcome
            return outcome[0]
