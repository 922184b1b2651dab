"""Passing this process's signals on to the job that it runs in the foreground."""

import asyncio
import contextlib
import math
import os
import signal
from collections.abc import Callable

from muster.console.output import say
from muster.runtime.parent_pipe import ParentPipe
from muster_proto import specs

# Slurm follows SIGTSTP with SIGSTOP, so SIGCONT may be waiting already when the handler runs.
_CONTINUED_WITHIN_S = 0.05


def has_terminal() -> bool:
    """Whether a person's Ctrl-C would reach this process."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


class Foreground:
    """While it is entered, each signal goes where `send_to` says, and Ctrl-Z to `suspend`."""

    def __init__(
        self, parent: ParentPipe | None = None, *, scheduled: bool = False, quiet: bool = False
    ) -> None:
        """A `scheduled` job may get one signal by several ways."""
        self._parent, self._scheduled, self._quiet = parent, scheduled, quiet
        self._send: Callable[[int], None] | None = None
        self._unsent: list[int] = []
        self.suspend: Callable[[bool], None] = lambda suspended: None
        self._heard_at: dict[int, float] = {}
        self._stopping: asyncio.TimerHandle | None = None
        self._stack = contextlib.ExitStack()

    def send_to(self, send: Callable[[int], None]) -> None:
        self._send = send
        while self._unsent:
            send(self._unsent.pop(0))

    def __enter__(self) -> "Foreground":
        self._loop = asyncio.get_running_loop()
        handlers: dict[int, Callable[[int], None]] = {
            signal.SIGTSTP: self._stop_soon,
            signal.SIGCONT: self._go_on,
            **dict.fromkeys(specs.ENDING_SIGNALS, self._end),
            **dict.fromkeys(specs.WARNING_SIGNALS, self._warn),
        }
        for number, handler in handlers.items():
            if not (
                number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            ):  # nohup
                self._loop.add_signal_handler(number, handler, number)
            # The job has ended by then, and nothing may keep its report from being written.
            self._stack.callback(signal.signal, number, signal.SIG_IGN)
            self._stack.callback(self._loop.remove_signal_handler, number)
        if self._parent:
            self._stack.enter_context(
                self._parent.held(self._is_ending, lambda on: self.suspend(on))
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _is_ending(self) -> bool:
        return not self._heard_at.keys().isdisjoint(specs.ENDING_SIGNALS)

    def _end(self, number: int) -> None:
        # A repeated signal is usually one request that arrived by two ways; Ctrl-C is meant.
        if self._is_ending() and not (number == signal.SIGINT and self._is_meant_again()):
            return
        if not self._is_ending() and not self._quiet:
            hint = "; press Ctrl-C again to kill it at once" if number == signal.SIGINT else ""
            say(f"stopping the job on {signal.Signals(number).name}{hint}")
        self._pass_on(number)

    def _is_meant_again(self) -> bool:
        """LSF's bkill begins with SIGINT too, which may reach this process by two ways at once."""
        typed = self._parent.typed_again if self._parent else has_terminal()
        last = max(self._heard_at.get(number, -math.inf) for number in specs.ENDING_SIGNALS)
        return typed or not self._scheduled or self._loop.time() - last >= specs.SAME_SIGNAL_S

    def _warn(self, number: int) -> None:
        since = self._loop.time() - self._heard_at.get(number, -math.inf)
        if not self._scheduled or since >= specs.SAME_SIGNAL_S:
            self._pass_on(number)

    def _pass_on(self, number: int) -> None:
        self._heard_at[number] = self._loop.time()
        (self._send or self._unsent.append)(number)

    def _stop_soon(self, number: int) -> None:
        self._stopping = self._stopping or self._loop.call_later(_CONTINUED_WITHIN_S, self._stop)

    def _go_on(self, number: int) -> None:
        if self._stopping:
            self._stopping.cancel()
            self._stopping = None

    def _stop(self) -> None:
        # The ranks are in sessions of their own, so Ctrl-Z does not reach them.
        self.suspend(True)
        os.kill(os.getpid(), signal.SIGSTOP)
        self.suspend(False)
