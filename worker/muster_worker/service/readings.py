"""Reading all of a node's GPUs while someone looks at them. An idle worker leaves NVML alone."""

import asyncio
import contextlib
import logging

from muster_proto.hardware_pb2 import Gpu
from muster_worker.hardware import Hardware

# For a driver that was away.
AGAIN_S = 20.0

log = logging.getLogger("muster")


class Readings:
    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._task: asyncio.Task[None] | None = None
        self._unsent: list[Gpu] = []

    def want(self, wanted: bool) -> None:
        if wanted and not self._task:
            self._task = asyncio.create_task(self._read())
        elif self._task and not wanted:
            self._task.cancel()
            self._task = None

    def take(self) -> list[Gpu]:
        """Each is given once, so that the coordinator knows its age."""
        readings, self._unsent = self._unsent, []
        return readings

    async def _read(self) -> None:
        while True:
            try:
                async with contextlib.aclosing(self._hardware.readings()) as updates:
                    async for gpus in updates:
                        self._unsent = gpus
            except OSError as error:
                log.warning("cannot read the GPUs: %s", error)
            await asyncio.sleep(AGAIN_S)
