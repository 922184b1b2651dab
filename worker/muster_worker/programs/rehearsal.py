"""Runs small and large collectives with checked results, one rank for each GPU."""

from __future__ import annotations

import contextlib
import datetime
import os
import signal
import time
from typing import Any, Callable

import torch
import torch.distributed as dist

from .channel import Channel, begin_phase, take_order
from .devices import Devices, devices_for
from .messages import Loaded, RehearsalResult
from .system import die_with_parent

COLLECTIVE_S = 15.0
# Another node may still be importing torch.
MEETING_S = 180.0
# Some faults begin only above a size, where NCCL changes its protocol or algorithm.
SMALL, MEDIUM, LARGE = 1 << 10, 2 << 20, 32 << 20
TIMED_CALLS = 3
# The worker's deadlines decide, not torch's.
_NEVER = datetime.timedelta(hours=1)


class _Failed(Exception):
    def __init__(self, outcome: str, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class _Rank:
    def __init__(self, channel: Channel, order: dict[str, Any], place: int) -> None:
        """`place` is among the order's GPUs."""
        order, gpu = (_alone(order, place), 0) if order["each_alone"] else (order, place)
        self._channel, self._order, self._gpu, self._place = channel, order, gpu, place
        self._devices: Devices = devices_for(order)
        self._rank, self._world = int(order["first_rank"]) + gpu, int(order["world_size"])
        self._meetings = 0
        self.started = False

    def rehearse(self) -> dict[str, Any]:
        self._begin("context", None)
        # CUDA skips a GPU that it cannot use, and then numbers the rest differently from NVML.
        got = self._devices.uuid(self._gpu)
        if got and got != (wanted := self._order["gpus"][self._gpu]["uuid"]):
            raise _Failed("wrong-gpu", f"CUDA's device {self._gpu} is {got}, not {wanted}")
        self._devices.select(self._gpu)
        self._device = self._devices.device(self._gpu)
        # Loading a kernel can mean compiling it, which no collective's deadline should cover.
        numbers = torch.cat([self._numbers(SMALL) + 1, self._numbers(SMALL) * 2])
        torch.equal(numbers, torch.zeros_like(numbers))
        self._store = self._open_store()
        self._store.set_timeout(_NEVER)
        self._meet()

        self.started = True
        self._begin("connect", None)
        dist.init_process_group(
            self._devices.backend,
            store=dist.PrefixStore("group", self._store),
            rank=self._rank,
            world_size=self._world,
            timeout=_NEVER,
        )
        for size in (SMALL, MEDIUM):
            self._all_reduce(size)
        self._broadcast(MEDIUM)
        self._all_gather(SMALL)
        self._all_to_all(MEDIUM)  # rings and trees use only some of the pairs
        seconds = self._all_reduce(LARGE)
        if self._world > 1 and self._all_agree(seconds < 0.1):
            seconds = self._time_all_reduce(LARGE)
        self._part()
        return {"bus_gbps": LARGE / seconds / 1e9 * 2 * (self._world - 1) / self._world}

    def _open_store(self) -> dist.Store:
        if self._order["address"] is None:
            return dist.FileStore(self._order["store"], self._world)
        self._begin("meeting the other nodes", MEETING_S)
        self.started = True
        host, port = self._order["address"]
        return dist.TCPStore(host, port, self._world, self._rank == 0, _NEVER)

    def _part(self) -> None:
        """A node is killed once its ranks pass, so none may pass before all have finished."""
        self._meet()
        with contextlib.suppress(RuntimeError):  # rank 0 holds the store, and may be gone first
            self._store.add("parted", 1)
        while self._rank == 0 and self._store.add("parted", 0) < self._world:
            time.sleep(0.01)

    def _numbers(self, size: int) -> torch.Tensor:
        """Small whole numbers, which floats add exactly in any order."""
        return torch.arange(1, 257, dtype=torch.float32, device=self._device).repeat(size // 1024)

    def _all_reduce(self, size: int) -> float:
        data = self._numbers(size).add_(self._rank)
        expected = self._numbers(size).mul_(self._world).add_(sum(range(self._world)))
        return self._run("all_reduce", lambda: dist.all_reduce(data), data, expected)

    def _time_all_reduce(self, size: int) -> float:
        """Ranks leave a meeting milliseconds apart, which is longer than a fast link needs."""
        data = torch.zeros_like(self._numbers(size))
        self._begin(f"all_reduce of {size} bytes", COLLECTIVE_S)
        dist.all_reduce(data)  # brings the ranks into step
        self._devices.synchronize(self._gpu)
        began = time.perf_counter()
        for _ in range(TIMED_CALLS):
            dist.all_reduce(data)
        self._devices.synchronize(self._gpu)
        return (time.perf_counter() - began) / TIMED_CALLS

    def _broadcast(self, size: int) -> None:
        data = self._numbers(size) * (1 if self._rank == 0 else -1)
        self._run("broadcast", lambda: dist.broadcast(data, 0), data, self._numbers(size))

    def _all_gather(self, size: int) -> None:
        expected = torch.cat([self._numbers(size) + rank for rank in range(self._world)])
        own, result = self._numbers(size) + self._rank, torch.zeros_like(expected)
        parts = list(result.chunk(self._world))
        self._run("all_gather", lambda: dist.all_gather(parts, own), result, expected)

    def _all_to_all(self, size: int) -> None:
        def part(sender: int, receiver: int) -> torch.Tensor:
            return self._numbers(size // 8) + (sender * self._world + receiver)

        ranks = range(self._world)
        sent = torch.cat([part(self._rank, other) for other in ranks])
        expected = torch.cat([part(other, self._rank) for other in ranks])
        result = torch.zeros_like(sent)
        self._run("all_to_all", lambda: dist.all_to_all_single(result, sent), result, expected)

    def _run(
        self, name: str, call: Callable[[], object], result: torch.Tensor, expected: torch.Tensor
    ) -> float:
        size = result.numel() * result.element_size()
        self._devices.synchronize(self._gpu)
        self._meet()
        # NCCL connects inside the call and moves the data after it, so each has its own deadline.
        self._begin("connect", None)
        began = time.perf_counter()
        call()
        slack_s = 8 * size / (self._order["slowest_gbps"] * 1e9)
        self._begin(f"{name} of {size} bytes", COLLECTIVE_S + slack_s)
        self._devices.finish_collective(self._gpu, result)
        seconds = time.perf_counter() - began
        if not torch.equal(result, expected):
            raise _Failed(
                "wrong-result", f"{name} of {size} bytes gave rank {self._rank} wrong values"
            )
        return seconds

    def _all_agree(self, vote: bool) -> bool:
        """Ranks that each went by their own clock could part ways, and seem to hang."""
        key = f"votes{self._meetings}"
        self._store.add(key, int(vote))
        self._meet()
        return bool(self._store.add(key, 0) == self._world)

    def _meet(self) -> None:
        """Wait for all ranks, through the store, so that none hides a peer's hang in start-up."""
        self._meetings += 1
        if self._store.add(f"arrived{self._meetings}", 1) == self._world:
            self._store.set(f"met{self._meetings}", "")
        self._store.wait([f"met{self._meetings}"])

    def _begin(self, phase: str, allow_s: float | None) -> None:
        begin_phase(self._channel, phase, allow_s, self._place)


def _alone(order: dict[str, Any], place: int) -> dict[str, Any]:
    """Hide the other GPUs from this process, as they will be from the job."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[place]
    return dict(order, gpus=[order["gpus"][place]], store=f"{order['store']}{place}")


def _run_rank(channel: Channel, order: dict[str, Any], gpu: int) -> int:
    die_with_parent()
    torch.set_num_threads(1)
    rank = _Rank(channel, order, gpu)
    result = RehearsalResult(event="result", outcome="passed")
    try:
        result["bus_gbps"] = rank.rehearse()["bus_gbps"]
    except _Failed as failure:
        result["outcome"], result["detail"] = failure.outcome, str(failure)
    except Exception as error:
        message = str(error).strip() or type(error).__name__
        if rank.started:
            result["outcome"], result["detail"] = "error", message[-2000:]
        else:
            # torch follows a CUDA error with lines of general advice.
            result["outcome"], result["detail"] = "not-started", message.splitlines()[0][:2000]
    channel.send(result)
    time.sleep(_NEVER.total_seconds())  # a rank that left would fail those still finishing
    return 0


def main(channel: Channel) -> int:
    channel.send(Loaded(event="loaded"))
    order = take_order(channel)
    # Forking saves an import for each rank. It is safe because nothing has touched CUDA yet.
    for gpu in range(max(len(order["gpus"]), 1)):
        if os.fork() == 0:
            os._exit(_run_rank(channel, order, gpu))
    _, status = os.wait()
    how = "an exit"
    if os.WIFSIGNALED(status):
        how = f"signal {os.WTERMSIG(status)} ({signal.strsignal(os.WTERMSIG(status))})"
    channel.send(RehearsalResult(event="result", outcome="error", detail=f"a rank died of {how}"))
    return 1
