"""A rank's and a loader worker's part in `muster profile`.

Until someone asks, all there is of it is a thread that is blocked in opening a named pipe, the
bell. The node's worker rings by opening the other end, which wakes every such thread at once, and
holds it open for as long as it wants them to record. So they stop if it dies, too.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib
import json
import os
import time
from typing import Any, BinaryIO, Callable

from .. import FOLDER, hide_from_warnings, start_thread

BELL, ORDER = "profile.bell", "profile.order"
# Each file of a profile is named "ORDER_ID.RANK_PID" and then one of these. A loader worker's has
# its own pid before the suffix.
BEGUN_SUFFIX, RECORDING_SUFFIX, LOADER_SUFFIX = ".begun", ".recording", ".loader"
MAX_RECORDING_BYTES = 4 << 20
MAX_LOADER_BYTES = 512 << 10
# No order lasts longer, whatever becomes of those who gave it.
LONGEST_S = 360.0
LOOK_S = 0.05


class Order:
    """It stands for as long as both of its checks hold. Each makes one system call."""

    def __init__(self, folder: str, bell: int, file: BinaryIO) -> None:
        self._bell, self._file = bell, file
        fields = json.load(file)
        self.steps: int = fields["steps"]
        self.max_events: int = fields["max_events"]
        self.stem = f"{folder}/{fields['id']}"
        self._ends_at = time.monotonic() + LONGEST_S

    def is_rung_for(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            if not os.read(self._bell, 1):
                return False
        return time.monotonic() < self._ends_at

    def is_latest(self) -> bool:
        """The bell may have stopped and begun again between two looks."""
        return os.fstat(self._file.fileno()).st_nlink > 0


class Witness:
    """When a long native call gives the GIL back, the heartbeat's thread may get it first.

    The training would then move on before the sampler saw it, so that thread takes the sample.
    """

    sample: Callable[[], None] | None = None
    # By the monotonic clock. In the middle of its work, that thread takes none.
    busy_until_ns = 0.0


class ScriptsProfiler:
    """A process can have only one of torch's profilers, and the script's comes first."""

    is_active = False
    # Set while Muster's may be recording.
    make_way: Callable[[], None] | None = None
    # The thread that is starting or stopping Muster's.
    exempt = 0


def listen(role: str) -> None:
    """`role` names the module that records."""
    start_thread(functools.partial(_answer_bell, os.environ[FOLDER], role))


def _answer_bell(folder: str, role: str) -> None:
    path, answered = f"{folder}/{BELL}", ""
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        while True:
            with open(path, "rb", buffering=0) as bell, contextlib.suppress(Exception):
                os.set_blocking(bell.fileno(), False)
                with open(f"{folder}/{ORDER}", "rb") as file:
                    order = Order(folder, bell.fileno(), file)
                    if order.stem != answered:
                        answered = order.stem
                        importlib.import_module(f".{role}", __package__).record(order)
            time.sleep(LOOK_S)


def hook_loaders(signal_handling: Any) -> None:
    """A loader worker calls this function first, however it was started, and nothing else does."""
    set_handlers = signal_handling._set_worker_signal_handlers

    def _set_worker_signal_handlers() -> None:
        set_handlers()
        with contextlib.suppress(Exception):
            listen("loader")

    signal_handling._set_worker_signal_handlers = _set_worker_signal_handlers


def hook_profiler(profiler: Any) -> None:
    """All of torch's profilers go through these three. One with a schedule prepares long before."""

    def wrap(name: str, activates: bool) -> None:
        original = getattr(profiler, name)

        @functools.wraps(original)
        @hide_from_warnings
        def noted(*args: Any, **kwargs: Any) -> Any:
            if ScriptsProfiler.exempt != _thread.get_ident():
                ScriptsProfiler.is_active = activates
                if make_way := ScriptsProfiler.make_way:
                    make_way()
            return original(*args, **kwargs)

        setattr(profiler, name, noted)

    wrap("_disable_profiler", activates=False)
    wrap("_enable_profiler", activates=True)
    wrap("_prepare_profiler", activates=True)
