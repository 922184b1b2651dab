"""The node's GPUs as they stand: the inventory, others' claims, and what the cache remembers."""

import asyncio
import socket
import time
from collections.abc import Callable, Mapping

from muster_proto import hardware_pb2 as hw
from muster_worker.hardware.visibility import restrict
from muster_worker.preflight import claims
from muster_worker.preflight.cache import Cache
from muster_worker.settings import Settings

# A suspended or stuck job must not keep the turn from everyone else for ever.
LONGEST_TURN_S = 300.0
_WAITING = "waiting for another preflight on this machine"
_BOUNDS = ("gpus", "cpus", "memory")


async def look(
    settings: Settings, env: Mapping[str, str], own: claims.GpuClaims, *, patient: bool = True
) -> tuple[hw.Machine, Cache]:
    inventory = await settings.hardware.inventory(patient=patient)
    machine = restrict(inventory, env.get("CUDA_VISIBLE_DEVICES"), settings.allotment)
    for gpu in machine.gpus:
        if rival := own.rival(gpu.uuid):
            gpu.holders.insert(0, rival)
    if settings.isolator:
        settings.isolator.describe(machine)
    return machine, Cache(settings.cache, settings.hardware.identity, machine)


def honour_service(machine: hw.Machine) -> None:
    """A run outside the queue keeps off what the node's service has taken out of use."""
    for gpu in machine.gpus:
        if not gpu.quarantine and claims.holder_of(f"quarantine/{gpu.uuid}"):
            gpu.quarantine = "this node's Muster service keeps it out of use (see `muster nodes`)"


def isolation_notices(identity: str, isolation: hw.Isolation) -> list[str]:
    """The claims by which a service tells every user of its node what it enforces."""
    held = [name for name in _BOUNDS if getattr(isolation, name).enforced]
    return [f"{identity}/{name}" for name in ("service", *held)]


def service_isolation(identity: str) -> hw.Isolation | None:
    """None where no service runs."""
    if not claims.holder_of(f"isolation/{identity}/service"):
        return None
    isolation = hw.Isolation()
    for name in _BOUNDS:
        getattr(isolation, name).enforced = bool(claims.holder_of(f"isolation/{identity}/{name}"))
    return isolation


class Turn:
    """One survey at a time, until its GPUs are claimed, so that none is probed as it is taken."""

    def __init__(self, settings: Settings) -> None:
        self._name = f"turn/{settings.hardware.identity}"
        self._claim: socket.socket | None = None
        self._line, self._is_first = settings.line, False

    @property
    def is_held(self) -> bool:
        return self._is_first or self._claim is not None

    def try_take(self) -> bool:
        self._claim = self._claim or claims.take(self._name)
        return self._claim is not None

    async def take(self, say: Callable[[str], None]) -> None:
        if not self._is_first:
            # With no limit, unlike below: a long line of this worker's own attempts is not stuck.
            saying = asyncio.get_running_loop().call_later(1, say, _WAITING)
            try:
                self._is_first = await self._line.acquire()
            finally:
                saying.cancel()
        began = time.monotonic()
        while not self.try_take() and (waited := time.monotonic() - began) < LONGEST_TURN_S:
            if waited > 1:
                say(_WAITING)
            await asyncio.sleep(0.05)

    def give(self) -> None:
        if self._claim:
            self._claim.close()
            self._claim = None
        if self._is_first:
            self._is_first = False
            self._line.release()
