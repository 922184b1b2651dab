"""The rank's other threads: which ones the main thread waits for, and whether any is at work."""

from __future__ import annotations

import threading
from types import FrameType
from typing import Dict, List

from . import is_sentinels
from .main_thread import is_installed, walk

Stacks = Dict[threading.Thread, List[FrameType]]

MAX_THREADS = 64

_WAITS = ("/threading.py", "/queue.py")
_FUTURES = ("/concurrent/futures/_base.py", "/multiprocessing/pool.py")
POOLS = ("/concurrent/futures/thread.py", "/multiprocessing/pool.py")


def others(innermost: dict[int, FrameType]) -> Stacks:
    threads = [t for t in threading.enumerate() if t is not threading.main_thread() and t.ident]
    return {thread: walk(innermost.get(thread.ident or 0)) for thread in threads[:MAX_THREADS]}


def is_waiting_for_one(main: list[FrameType]) -> bool:
    return bool(main) and _is_in(main[-1], _WAITS)


def awaited(main: list[FrameType], stacks: Stacks) -> list[threading.Thread]:
    """The thread being joined, the pool behind a future, or those that share the queue or event.

    A metrics thread knows none of these, so its chatter cannot hide a deadlock.
    """
    if any(_is_in(frame, _FUTURES) for frame in main[-6:]):
        return [t for t, frames in stacks.items() if any(_is_in(f, POOLS) for f in frames)]
    waited_on = next(frame for frame in main[-4:] if _is_in(frame, _WAITS)).f_locals.get("self")
    if isinstance(waited_on, threading.Thread) or waited_on is None:
        return [thread for thread in stacks if thread is waited_on]
    return [t for t, frames in stacks.items() if any(_knows(f, waited_on) for f in frames[:12])]


def in_autograd(innermost: dict[int, FrameType]) -> list[FrameType]:
    """The stack of a hook, a checkpoint or a compilation that autograd runs on its own thread."""
    started = {t.ident for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    native = (frame for ident, frame in innermost.items() if ident not in started)
    return next((walk(frame) for frame in native if not is_sentinels(frame)), [])


def at_work(stacks: Stacks) -> list[int]:
    """The native ids of those that could still enter a collective.

    An idle pool's thread has no task, and a library's daemon that is not in torch.distributed has
    its own affairs.
    """

    def may_communicate(frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return "/torch/distributed/" in file or not is_installed(file)

    return [
        thread.native_id or 0
        for thread, frames in stacks.items()
        if frames
        and not _is_in(frames[-1], POOLS)
        and (
            not thread.daemon
            or isinstance(thread, threading.Timer)
            or any(map(may_communicate, frames))
        )
    ]


def _is_in(frame: FrameType, files: tuple[str, ...]) -> bool:
    return frame.f_code.co_filename.endswith(files)


def _knows(frame: FrameType, thing: object) -> bool:
    names, own = frame.f_code.co_names, dict(frame.f_locals)
    members = getattr(own.get("self"), "__dict__", {})
    values = [*own.values(), *map(frame.f_globals.get, names), *map(members.get, names)]
    return any(value is thing for value in values)
