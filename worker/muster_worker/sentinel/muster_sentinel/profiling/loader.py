"""Recording a loader worker. It can end at any moment, so it writes as it goes."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import threading
from types import FrameType

from . import LOADER_SUFFIX, MAX_LOADER_BYTES, Order, Witness, sampler

# There are many workers, and their work need not be told apart from a step's.
INTERVAL_US = 5000


def record(order: Order) -> None:
    Witness.busy_until_ns = 0  # its parent may have forked it in the middle of a heartbeat
    rank = multiprocessing.parent_process()
    stem = f"{order.stem}.{rank and rank.pid}"
    timeline, was_idle, room = sampler.Timeline(), True, MAX_LOADER_BYTES

    def write() -> bool:
        nonlocal room
        room -= file.write(json.dumps(timeline.take(), separators=(",", ":")).encode() + b"\n")
        return room > 0

    def look(caught: list[FrameType]) -> tuple[list[FrameType], str]:
        nonlocal was_idle
        frames = _within_loop(caught)
        idle = not frames or _is_awaiting_indices(frames[-1])
        if idle and not was_idle:
            write()  # that may have been its last batch
        was_idle = idle
        return ([], sampler.IDLE) if idle else (frames, "")

    path = f"{stem}.{os.getpid()}{LOADER_SUFFIX}"
    with contextlib.suppress(OSError), open(path, "xb", buffering=0) as file:
        sampler.Sampler(timeline, threading.main_thread, look, INTERVAL_US).run(
            write, order.is_rung_for, write, order.is_latest
        )


def _within_loop(frames: list[FrameType]) -> list[FrameType]:
    """Outside it, a forked worker has the stack that its parent had."""
    for depth, frame in enumerate(frames):
        if frame.f_code.co_name == "_worker_loop":
            return frames[:depth]
    return []


def _is_awaiting_indices(outermost: FrameType) -> bool:
    code = outermost.f_code
    return code.co_name == "get" and code.co_filename.endswith("/multiprocessing/queues.py")
