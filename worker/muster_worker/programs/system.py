"""Linux calls that the shim and its programs share."""

from __future__ import annotations

import ctypes
import os
import signal
import termios

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

# These are for the ranks, and the worker decides what they mean.
JOB_SIGNALS = (
    signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2,
)  # fmt: skip


def block_job_signals() -> None:
    """A scheduler that signals every process must not end a probe, or make torchrun act."""
    signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)


def unblock_job_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_main_thread(pid: int, number: int) -> None:
    if hasattr(_libc, "tgkill"):
        _libc.tgkill(pid, pid, number)
    else:
        os.kill(pid, number)


def open_stream(terminal: bool) -> tuple[int, int]:
    """The reading and writing ends of an output stream. Progress bars need a terminal."""
    if not terminal:
        return os.pipe()
    try:
        reader, writer = os.openpty()
    except OSError:
        return os.pipe()
    settings = termios.tcgetattr(writer)
    settings[1] &= ~termios.OPOST  # the real terminal adds the carriage returns
    termios.tcsetattr(writer, termios.TCSANOW, settings)
    return reader, writer
