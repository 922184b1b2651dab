"""Reports from inside a rank.

It runs in the job's interpreter, so it uses the standard library of Python 3.8 and whatever torch
the script has already imported. It adds no collective, draws no random number, never blocks the
rank and never raises into it.
"""

from __future__ import annotations

# Taken before gevent or eventlet can replace it. Theirs would block the script's own thread.
from _thread import start_new_thread

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

# The folder for heartbeats and stack dumps.
FOLDER = "MUSTER_RANKS"
# "pid:identity" of the process that took this environment's rank, which its children then leave.
OWNER = "MUSTER_RANK_OWNER"
# Under --exec: "device:inode" of the two streams that the shim reads, and its socket for more.
STREAMS = "MUSTER_STREAMS"
STREAMS_SOCKET = "streams"
# Where other GPUs are hidden from the job: nvidia-smi's numbers, outside it, of its own.
GPU_NUMBERS = "MUSTER_GPU_NUMBERS"
# The bytes of --gpu-share.
GPU_SHARE = "MUSTER_GPU_SHARE"
# Set by --no-audit.
NO_AUDIT = "MUSTER_NO_AUDIT"
# SIGRTMIN + 7 makes a process write its stacks. Scripts and libraries leave it alone.
DUMP_SIGNAL = 41
# While this file is in the folder, heartbeats carry the stack even if the rank makes progress.
WANT_STACKS = "want-stacks"


def hide_from_warnings(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Make a warning from within the wrapped function name the wrapper's caller.

    Python's warnings pass over a frame whose file has both of these words in its name.
    """
    code = wrapper.__code__
    wrapper.__code__ = code.replace(co_filename=f"{code.co_filename}[importlib._bootstrap]")
    return wrapper


def start_thread(work: Callable[[], None]) -> None:
    """Not a threading.Thread, which scripts that count or join all threads would find."""
    import signal  # here, since most processes never need it

    def sentinel_thread() -> None:
        # Signals must interrupt the script's thread, as they would without this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    start_new_thread(sentinel_thread, ())


def is_sentinels(frame: FrameType | None) -> bool:
    """Whether it runs on one of those threads."""
    while frame and frame.f_back:
        frame = frame.f_back
    return frame is not None and frame.f_globals is globals()
