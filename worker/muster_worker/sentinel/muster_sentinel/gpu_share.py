"""Keeping torch's allocator within the job's share of a GPU.

The worker's measurements come seconds apart. In that time a job could take its neighbour's memory.
"""

from __future__ import annotations

import contextlib
import os

from . import GPU_SHARE

TYPE_CHECKING = False  # importing typing would slow every process's start
if TYPE_CHECKING:
    from typing import Any


def cap(torch: Any) -> None:
    size = int(os.environ[GPU_SHARE])

    def apply() -> None:
        with contextlib.suppress(Exception):
            whole = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(min(size / whole, 1.0), 0)

    # It runs when the script first uses CUDA, so a process that never does gets no context.
    torch.cuda._lazy_call(apply)
