"""Reading times and values without making the host wait for a GPU.

Only the training thread comes here, or autograd's thread while the training thread waits for it.
"""

from __future__ import annotations

import collections
import math
import os
import time
from collections.abc import Iterable
from typing import Any, Callable

from .. import GPU_NUMBERS

MAX_WAITING = 256


class HostClock:
    on_gpu = False

    def start(self) -> Any:
        return time.perf_counter()

    def mark(self) -> Any:
        return time.perf_counter()

    def has_reached(self, mark: Any) -> bool:
        return True

    def between(self, first: Any, second: Any) -> float:
        return float(second - first)


class GpuClock(HostClock):
    """Marks are events in the training's stream, so a span is the time that the GPU spent on it.

    A wait for data therefore counts only as far as the GPU ran out of work meanwhile.
    """

    on_gpu = True

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index
        self._stream = None

    def start(self) -> Any:
        self._stream = self._cuda.current_stream(self._index)
        return self.mark()

    def mark(self) -> Any:
        """None during the capture of a graph."""
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def has_reached(self, mark: Any) -> bool:
        return not self._cuda.is_current_stream_capturing() and bool(mark.query())

    def between(self, first: Any, second: Any) -> float:
        return float(first.elapsed_time(second)) / 1000


class Values:
    """Small tensors on their way to the host."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._plain = torch.Tensor, torch.nn.Parameter
        self._waiting: collections.deque[tuple[Any, Any, Callable[[Any], None]]]
        self._waiting = collections.deque()

    def can_read(self, tensor: Any) -> bool:
        """A subclass, such as DTensor, could answer with a collective."""
        if type(tensor) not in self._plain or tensor.layout is not self._torch.strided:
            return False
        if tensor.is_quantized or tensor.is_complex() or getattr(tensor, "is_nested", False):
            return False
        if tensor.is_cuda:
            capturing = self._torch.cuda.is_current_stream_capturing()
            return not capturing and len(self._waiting) < MAX_WAITING
        return bool(tensor.device.type == "cpu")

    def read(self, tensor: Any, deliver: Callable[[Any], None]) -> None:
        """`deliver` gets the tensor as a list or a number, now or from a later `collect`."""
        if not tensor.is_cuda:
            deliver(tensor.tolist())
            return
        copy = tensor.detach().to("cpu", non_blocking=True)  # torch pins the destination
        copied = self._torch.cuda.Event()
        copied.record(self._torch.cuda.current_stream(tensor.device))
        self._waiting.append((copied, copy, deliver))

    def collect(self) -> None:
        if self._waiting and not self._torch.cuda.is_current_stream_capturing():
            while self._waiting and self._waiting[0][0].query():
                _, copy, deliver = self._waiting.popleft()
                deliver(copy.tolist())


def some_of(tensor: Any, most: int) -> Any:
    """A view of values that are spread over it."""
    count = min(tensor.numel(), most)
    stride = (tensor.numel() - 1) // max(count - 1, 1)
    return tensor.detach().as_strided((count,), (stride,))


def checksum(samples: list[float]) -> dict[str, float] | None:
    # Weights that differ, so that changes which cancel out, as a softmax's do, still show.
    total = sum(sum(samples[place::7]) * (1 + place / 7) for place in range(7))
    size = sum(map(abs, samples))
    return {"sum": total, "size": size} if math.isfinite(size) else None


def gpu_number(index: int) -> int | None:
    """nvidia-smi's number for CUDA's. Muster lists a job's GPUs by those numbers."""
    for variable in ("CUDA_VISIBLE_DEVICES", GPU_NUMBERS):
        if variable in os.environ:
            names = [name.strip() for name in os.environ[variable].split(",")]
            if index >= len(names) or not names[index].isdigit():
                return None
            index = int(names[index])
    return index


def gpu_numbers(indices: Iterable[int]) -> list[int]:
    return [number for number in map(gpu_number, indices) if number is not None]


def holding(parameters: Iterable[Any], cuda: Any) -> list[int]:
    """CUDA's numbers of the GPUs that these parameters are trained on."""
    gpus = sorted({p.device.index for p in parameters if p.device.type == "cuda"})
    if not gpus and cuda.is_initialized() and cuda.memory_allocated():
        return [cuda.current_device()]  # they are offloaded to the CPU
    return gpus


def contexts(torch: Any) -> list[dict[str, Any]]:
    """The GPUs on which this process has a context. Asking creates none."""
    cuda = torch.cuda
    return [
        {
            "gpu": gpu_number(index),
            "allocated_bytes": cuda.max_memory_allocated(index),
            "reserved_bytes": cuda.max_memory_reserved(index),
        }
        for index in range(cuda.device_count())
        if torch._C._cuda_hasPrimaryContext(index) and gpu_number(index) is not None
    ]
