"""What the training thread is waiting for when a sample catches it."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

from .. import main_thread, threads
from . import sampler

# Looking for the threads behind a queue reads every thread's variables.
AWAITED_FOR_US = 500_000

# On a GPU, calls that block until the work before them is done, collectives included.
_SYNCHRONISING = {
    "item", "cpu", "tolist", "numpy", "to", "cuda", "float", "int", "bool", "synchronize",
    "_cuda_synchronize",
}  # fmt: skip


class TrainingThread:
    def __init__(self) -> None:
        self.thread = threading.main_thread()
        self.on_gpu = False
        self._awaited: dict[object, tuple[int, list[threading.Thread]]] = {}
        self._may_block: dict[tuple[int, int, bool], bool] = {}
        self._turn = 0

    def look(self, frames: list[FrameType]) -> tuple[list[FrameType], str]:
        if not frames:
            return frames, ""
        if not _awaits_loader(frames) and threads.is_waiting_for_one(frames[:1]):
            frames = self._awaited_stack(frames) + frames
        if _awaits_loader(frames):
            return frames, sampler.LOADER
        # A GPU's host spins while it waits, so there the place alone has to tell.
        if self._is_where_peers_block(frames[0]) and (self.on_gpu or self._is_asleep()):
            return frames, sampler.PEERS
        return frames, ""

    def _awaited_stack(self, frames: list[FrameType]) -> list[FrameType]:
        """That of a thread which works for this one, as a prefetcher or a pool's does."""
        key, now = tuple((id(f.f_code), f.f_lasti) for f in frames[:8]), sampler.now_us()
        until, awaited = self._awaited.get(key, (0, []))
        innermost = _other_threads()
        # A script may start a new thread in each step.
        if now >= until or not set(awaited).issubset(threading.enumerate()):
            found = threads.awaited(frames[::-1], threads.others(innermost))
            awaited = [thread for thread in found if thread is not self.thread]
            self._awaited[key] = now + AWAITED_FOR_US // (1 if awaited else 10), awaited
        stacks = [sampler.walk(innermost.get(thread.ident or 0)) for thread in awaited]
        working = [stack for stack in stacks if stack and not _is_resting(stack)]
        self._turn += 1
        return working[self._turn % len(working)] if working else []

    def _is_where_peers_block(self, frame: FrameType) -> bool:
        code = frame.f_code
        key = id(code), frame.f_lasti, self.on_gpu
        if key not in self._may_block:
            # Reading bytecode is slow, and most code has no such call.
            calls = {"wait", *(_SYNCHRONISING if self.on_gpu else ())}.intersection(code.co_names)
            callee = main_thread.native_call(code, frame.f_lasti)[1] if calls else ""
            self._may_block[key] = (
                main_thread.is_in_backward([frame])
                or "/torch/distributed/" in code.co_filename
                or code.co_filename.endswith("/nn/parallel/distributed.py")
                or (callee == "wait" and not code.co_filename.endswith("/subprocess.py"))
                or (code.co_name == "audited" and "/muster_sentinel/" in code.co_filename)
                or code.co_name == "_watched"
                or (self.on_gpu and callee in _SYNCHRONISING)
            )
        return self._may_block[key]

    def _is_asleep(self) -> bool:
        # After a fork, the main thread's own idea of its number may be its parent's.
        task = os.getpid() if self.thread is threading.main_thread() else self.thread.native_id
        try:
            fd = os.open(f"/proc/self/task/{task}/stat", os.O_RDONLY)
        except OSError:
            return False
        try:
            return os.read(fd, 128).rpartition(b") ")[2].startswith(b"S")
        finally:
            os.close(fd)


def _other_threads() -> dict[int, FrameType]:
    innermost = sys._current_frames()
    # With this frame in it there is a cycle, which keeps the script's tensors alive.
    del innermost[threading.get_ident()]
    return innermost


def _awaits_loader(frames: list[FrameType]) -> bool:
    return any(
        frame.f_code.co_name == "_get_data" and frame.f_code.co_filename.endswith("dataloader.py")
        for frame in frames[:16]
    )


def _is_resting(stack: list[FrameType]) -> bool:
    in_pool = stack[0].f_code.co_filename.endswith(threads.POOLS)
    return in_pool or (threads.is_waiting_for_one(stack[:1]) and not _awaits_loader(stack))
