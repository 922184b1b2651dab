"""Faults that the tests plant in rank 1, listed in the variable FAULTS."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path


def planted(rank):
    """The next fault. Each ends one attempt, and the attempt after the last is healthy."""
    for fault in os.environ.get("FAULTS", "").split() if rank == 1 else ():
        if not Path(f"{fault}.done").exists():
            Path(f"{fault}.done").touch()
            return fault
    return None


def misbehave(rank):
    fault = planted(rank)
    if fault == "hang":
        threading.Event().wait()
    elif fault == "raise":
        raise KeyError("label")
    elif fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "segfault":
        ctypes.string_at(0)


def outlast_hang_timeout():
    """Honest work, for long enough that a watch that took it for idleness would kill it."""
    end = time.monotonic() + float(os.environ.get("WORK_S", 0))
    while time.monotonic() < end:
        pass
