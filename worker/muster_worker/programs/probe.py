"""Copies a random pattern between GPUs and compares it on the CPU.

The worker holds the deadlines and kills this process if one passes. After any error it exits,
because a CUDA error can poison every later call.
"""

from __future__ import annotations

import time

import torch

from .channel import Channel, begin_phase, take_order
from .devices import Devices, NoCuda, devices_for
from .messages import Began, Opening, ProbeResult

# Each GPU holds one buffer of this size, and half as much again during a strided copy.
BUFFER_BYTES = 16 << 20
# Tried first, to learn how long the whole buffer may take.
FIRST_BYTES = 256 << 10
COPY_S = 5.0
# Once one pair has hung, the next is likelier to than to be slow. Its first direct copy then gets
# only this long, or this many times what its far larger copies through the host just took.
SUSPECT_S, SUSPECT_TIMES = 1.5, 10


class _WrongBytes(Exception):
    pass


class _Probe:
    def __init__(self, channel: Channel, devices: Devices) -> None:
        self._channel, self._devices = channel, devices
        self._pattern = torch.randint(1, 2**31 - 1, (BUFFER_BYTES // 4,), dtype=torch.int32)
        self._poison = ~self._pattern
        self._buffers: dict[int, torch.Tensor] = {}
        self.phase = "context"

    def open(self, gpu: int) -> None:
        if gpu in self._buffers:
            return
        self._channel.send(Opening(event="opening", gpu=gpu))
        self._begin("context", None)
        self._devices.select(gpu)  # or pinning would open GPU 0, and this one answer for its faults
        buffer = self._poison.to(self._devices.device(gpu), copy=True)
        self._staging = self._devices.pinned(self._pattern)
        # Loading a kernel can mean compiling it, which no copy's deadline should cover.
        buffer[:1024:2].copy_(buffer[1024:2048:2])
        buffer[:1024:2].zero_()
        self._devices.synchronize(gpu)
        self._buffers[gpu] = buffer

    def alone(self, gpu: int) -> ProbeResult:
        self._begin("alone", COPY_S)
        source, target = self._buffers[gpu].chunk(2)
        self._checked_copy((gpu, gpu), source, target, None)
        return ProbeResult(event="result")

    def pair(self, a: int, b: int, width_files: list[str], suspect: bool) -> ProbeResult:
        if not self._devices.offers_p2p(a, b):
            return ProbeResult(event="result", advertised=False)
        ways = ((a, b), (b, a))
        began = time.monotonic()
        host = [self._speed(way, "host", COPY_S) for way in ways]
        brief_s = max(SUSPECT_S, SUSPECT_TIMES * (time.monotonic() - began))
        first_s = min(brief_s, COPY_S) if suspect else COPY_S
        widths = [_read_width(file) for file in width_files]  # before the link idles again
        direct = [self._speed(way, "direct", first_s) for way in ways]
        for source, target in ways:
            # A strided copy runs a kernel on peer memory, as NCCL does.
            self._begin("direct", COPY_S + 20 * FIRST_BYTES / (min(direct) * 1e9))
            views = [self._buffers[gpu][: FIRST_BYTES // 4 : 2] for gpu in (source, target)]
            self._checked_copy((source, target), views[0], views[1], None)
        return ProbeResult(
            event="result", advertised=True, host_gbps=host, direct_gbps=direct, widths=widths
        )

    def _speed(self, way: tuple[int, int], route: str, first_allow_s: float) -> float:
        def copy(size: int, allow_s: float) -> float:
            self._begin(route, allow_s)
            source, target = (self._buffers[gpu][: size // 4] for gpu in way)
            through = self._staging[: size // 4] if route == "host" else None
            return self._checked_copy(way, source, target, through)

        first_s = copy(FIRST_BYTES, first_allow_s)
        expected_s = first_s * BUFFER_BYTES / FIRST_BYTES
        if expected_s > 1:
            return FIRST_BYTES / first_s / 1e9  # it crawls, and the whole would tell no more
        return BUFFER_BYTES / copy(BUFFER_BYTES, COPY_S + 10 * expected_s) / 1e9

    def _checked_copy(
        self,
        way: tuple[int, int],
        source: torch.Tensor,
        target: torch.Tensor,
        through: torch.Tensor | None,
    ) -> float:
        expected = self._pattern[: len(source)]
        source.copy_(expected)
        target.copy_(self._poison[: len(source)])  # or an earlier copy could pass for this one
        seconds = self._devices.copy(way, source, target, through)
        arrived = target.cpu()
        if not torch.equal(arrived, expected):
            wrong = int((arrived != expected).sum())
            raise _WrongBytes(f"{wrong} of {len(expected)} words arrived changed")
        return seconds

    def _begin(self, phase: str, allow_s: float | None) -> None:
        self.phase = phase
        begin_phase(self._channel, phase, allow_s)


def _read_width(file: str) -> int | None:
    try:
        with open(file) as source:
            return int(source.read())
    except (OSError, ValueError):
        return None


def main(channel: Channel) -> int:
    """Carry out the order's checks: each is one GPU alone, or a pair."""
    order = take_order(channel)
    torch.set_num_threads(1)
    probe = _Probe(channel, devices_for(order))
    for check in order["checks"]:
        channel.send(Began(event="began"))
        try:
            for gpu in check:
                probe.open(gpu)
            if len(check) == 1:
                result = probe.alone(check[0])
            else:
                width_files = [order["gpus"][gpu]["width_file"] for gpu in check]
                result = probe.pair(check[0], check[1], width_files, order["has_hung"])
        except _WrongBytes as wrong:
            result = ProbeResult(event="result", wrong=str(wrong), phase=probe.phase)
        except Exception as error:
            message = str(error).strip().partition("\n")[0][:500] or type(error).__name__
            result = ProbeResult(event="result", error=message, phase=probe.phase)
            result["no_cuda"] = isinstance(error, NoCuda)
            result["uncorrectable"] = "uncorrectable" in message  # torch gives only CUDA's words
            channel.send(result)
            return 1
        channel.send(result)
    return 0
