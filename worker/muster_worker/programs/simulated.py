"""The lowest layer on a simulated machine: a single copy, and a gate on each collective.

Its hangs really block and its corruption really changes bytes. Nothing above it sees the faults.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from typing import Any

import torch

from . import nccl_conf
from .devices import HostDevices

# NCCL's levels with the paths that each admits, and its old numbers for them.
_LEVELS = {"LOC": 0, "NVL": 1, "PIX": 2, "PXB": 3, "PHB": 5, "SYS": 6}
_LEVELS.update({"NVB": 1, "C2C": 1, "P2C": 3, "PXN": 3, "0": 0, "1": 2, "2": 3, "3": 5, "4": 6})


def _is_denied(file: str) -> bool:
    try:
        os.close(os.open(file, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


class SimulatedDevices(HostDevices):
    def __init__(
        self, simulation: dict[str, Any], gpus: list[dict[str, Any]], world_size: int
    ) -> None:
        self._simulation, self._gpus, self._world_size = simulation, gpus, world_size

    def uuid(self, gpu: int) -> str | None:
        name = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[gpu]
        if not name.isdigit():
            return name
        # CUDA counts only the GPUs that it may open.
        hidden = [n for n, file in enumerate(self._simulation["device_files"]) if _is_denied(file)]
        uuids = [uuid for n, uuid in enumerate(self._simulation["uuids"]) if n not in hidden]
        return str(uuids[int(name)]) if int(name) < len(uuids) else "missing"

    def offers_p2p(self, a: int, b: int) -> bool:
        return bool(self._link(a, b)["advertised"])

    def copy(
        self,
        gpus: tuple[int, int],
        source: torch.Tensor,
        target: torch.Tensor,
        through: torch.Tensor | None = None,
    ) -> float:
        used = {self._gpus[gpu]["index"] for gpu in gpus}
        if any(used & set(fault["gpus"]) for fault in self._faults("gpu-lost")):
            threading.Event().wait()
        target.copy_(source)
        size = source.numel() * source.element_size()
        if gpus[0] == gpus[1]:
            return size / 500e9
        if through is not None:
            return size / float(self._link(*gpus)["host_gbps"] * 1e9)
        return self._carry(gpus, target, size)

    def finish_collective(self, gpu: int, result: torch.Tensor) -> None:
        size = result.numel() * result.element_size()
        env = {**nccl_conf.read(os.environ, "."), **os.environ}
        for fault in self._faults("collective-error", "collective-hang"):
            cure = fault["cured_by"]
            cured = cure and all(env.get(name) == value for name, value in cure.items())
            if not cured and self._world_size >= fault["min_gpus"] and size >= fault["min_bytes"]:
                if fault["kind"] == "collective-hang":
                    print(fault["message"], flush=True)
                    threading.Event().wait()
                raise RuntimeError(fault["message"] or "NCCL error: unhandled system error")
        disabled = env.get("NCCL_P2P_DISABLE") == "1"
        reach = 0 if disabled else _LEVELS.get(env.get("NCCL_P2P_LEVEL", ""), _LEVELS["SYS"])
        for pair in itertools.combinations(range(len(self._gpus)), 2):
            if gpu in pair and self.offers_p2p(*pair) and self._link(*pair)["path"] <= reach:
                self._carry(pair, result, size)

    def _carry(self, gpus: tuple[int, int], data: torch.Tensor, size: int) -> float:
        """What a direct transfer does to the data, and how long it takes."""
        link = self._link(*gpus)
        seconds = size / float(link["direct_gbps"] * 1e9)
        for fault in self._faults("p2p-hang", "p2p-corrupt", "p2p-slow"):
            if link["pair"] not in fault["pairs"]:
                continue
            if fault["kind"] == "p2p-corrupt":
                data[len(data) // 2 :] = 0
            elif fault["kind"] == "p2p-hang" or fault["ratio"] == 0:
                threading.Event().wait()
            else:
                seconds = size / (fault["ratio"] * link["host_gbps"] * 1e9)
                time.sleep(seconds)
        return seconds

    def _link(self, a: int, b: int) -> dict[str, Any]:
        pair = sorted(self._gpus[gpu]["index"] for gpu in (a, b))
        return dict(next(link for link in self._simulation["links"] if link["pair"] == pair))

    def _faults(self, *kinds: str) -> list[dict[str, Any]]:
        return [
            fault
            for fault in self._simulation["faults"]
            if fault["kind"] in kinds
            and (fault["when_exists"] is None or os.path.exists(fault["when_exists"]))
        ]
