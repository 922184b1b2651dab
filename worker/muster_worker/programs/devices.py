"""The lowest layer: real GPUs, through torch, numbered as CUDA_VISIBLE_DEVICES lists them."""

from __future__ import annotations

import time
from typing import Any

import torch

# Fast links are timed over several copies, or the cost of launching one would hide their speed.
_TIMED_S = 0.002


class Devices:
    backend = "nccl"

    def device(self, gpu: int) -> torch.device:
        if not torch.cuda.is_available():
            reason = "cannot use CUDA here" if torch.version.cuda else "was built without CUDA"
            raise RuntimeError(f"torch {torch.__version__} {reason}")
        return torch.device("cuda", gpu)

    def select(self, gpu: int) -> None:
        torch.cuda.set_device(self.device(gpu))

    def uuid(self, gpu: int) -> str | None:
        """None if this torch does not say."""
        uuid = getattr(torch.cuda.get_device_properties(gpu), "uuid", None)
        return None if uuid is None else f"GPU-{uuid}"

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

        first = timed(1)  # also the warm-up, in which torch turns peer access on
        if first > 0.5:
            return min(first, timed(1))
        copies = max(1, min(20, int(_TIMED_S / timed(1))))
        return min(timed(copies) for _ in range(3))

    def finish_collective(self, gpu: int, result: torch.Tensor) -> None:
        self.synchronize(gpu)


def devices_for(order: dict[str, Any]) -> Devices:
    if order["simulation"] is None:
        return Devices()
    from .simulated import SimulatedDevices

    return SimulatedDevices(order["simulation"], order["gpus"])
