"""The lowest layer: real GPUs, through torch, numbered as CUDA_VISIBLE_DEVICES lists them."""

from __future__ import annotations

import ctypes
import time
import uuid
from typing import Any

import torch

# Fast links are timed over several copies, or the cost of launching one would hide their speed.
_TIMED_S = 0.002
_NO_SUCH_DEVICE = (100, 101)  # the driver's codes: none at all, and none of that number


class NoCuda(RuntimeError):
    """This interpreter can use no GPU at all."""


class Devices:
    backend = "nccl"

    def device(self, gpu: int) -> torch.device:
        if not torch.version.cuda:
            raise NoCuda(f"torch {torch.__version__} was built without CUDA")
        try:
            torch.cuda.init()  # is_available() would keep the reason to itself
        except Exception as error:
            raise NoCuda(f"torch {torch.__version__} cannot use CUDA here: {error}") from None
        return torch.device("cuda", gpu)

    def select(self, gpu: int) -> None:
        torch.cuda.set_device(self.device(gpu))

    def uuid(self, gpu: int) -> str | None:
        """None if the driver does not say. Old releases of torch do not pass it on."""
        try:
            driver = ctypes.CDLL("libcuda.so.1")
            device, name = ctypes.c_int(), ctypes.create_string_buffer(16)
            status = (
                driver.cuInit(0)
                or driver.cuDeviceGet(ctypes.byref(device), gpu)
                or driver.cuDeviceGetUuid(name, device)
            )
        except (OSError, AttributeError):
            return None
        if status in _NO_SUCH_DEVICE:
            return "missing"
        return None if status else f"GPU-{uuid.UUID(bytes=name.raw)}"

    def pinned(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like).pin_memory()

    def offers_p2p(self, a: int, b: int) -> bool:
        can = torch.cuda.can_device_access_peer
        return bool(can(a, b) and can(b, a))

    def synchronize(self, *gpus: int) -> None:
        for gpu in gpus:
            torch.cuda.synchronize(gpu)

    def copy(
        self,
        gpus: tuple[int, int],
        source: torch.Tensor,
        target: torch.Tensor,
        through: torch.Tensor | None = None,
    ) -> float:
        """Copy from one GPU to another, directly or through the host. Returns the best time."""

        def timed(copies: int) -> float:
            self.synchronize(*gpus)
            began = time.perf_counter()
            for _ in range(copies):
                target.copy_(source if through is None else through.copy_(source))
            self.synchronize(*gpus)
            return (time.perf_counter() - began) / copies

        best = timed(1)  # also the warm-up, in which torch turns peer access on
        if best < 0.5:
            copies = max(1, min(20, int(_TIMED_S / timed(1))))
            best = min(timed(copies) for _ in range(3))
        # What is compared must come from one copy, or repeats would fill in each other's gaps.
        target.zero_()
        return min(best, timed(1))

    def finish_collective(self, gpu: int, result: torch.Tensor) -> None:
        self.synchronize(gpu)


class HostDevices(Devices):
    """The CPU in place of each GPU."""

    backend = "gloo"

    def device(self, gpu: int) -> torch.device:
        return torch.device("cpu")

    def select(self, gpu: int) -> None:
        pass

    def uuid(self, gpu: int) -> str | None:
        return None

    def pinned(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like)

    def synchronize(self, *gpus: int) -> None:
        pass


def devices_for(order: dict[str, Any]) -> Devices:
    if not order["gpus"]:
        return HostDevices()
    if order["simulation"] is None:
        return Devices()
    from .simulated import SimulatedDevices

    return SimulatedDevices(order["simulation"], order["gpus"], order.get("world_size", 0))
