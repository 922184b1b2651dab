"""Reaching the main thread when it comes to none of the hooks, and with no signal."""

from __future__ import annotations

import ctypes
import sys
from types import FrameType

from ..audit import hooks
from . import sampler

# Under these, torch may have swapped the thread's state, and will put the old one back.
_UNSAFE = ("/torch/autograd/", "/torch/_", "/torch/distributed/", "/muster_sentinel/profiling/")

_pending: list[bool] = []


def interrupt_main_thread() -> None:
    """Between two of its instructions, it tells the profile that it was "interrupted"."""
    if not _pending:
        _pending.append(True)
        hooks.skip_frame(_interrupted.__code__)
        if ctypes.pythonapi.Py_AddPendingCall(_CALLBACK, None):
            _pending.clear()


def is_outside_torch(frame: FrameType | None) -> bool:
    files = [outer.f_code.co_filename for outer in sampler.walk(frame)]
    return not any(part in file for file in files for part in _UNSAFE)


def _interrupted(_: object) -> int:
    hooks.tell_profile("interrupted", sys._getframe().f_back)
    _pending.clear()
    return 0


_CALLBACK = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_interrupted)
