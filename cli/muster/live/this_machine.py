"""This machine's GPUs, read for as long as someone looks."""

import asyncio
import contextlib
import math
import threading
import time

from muster import places
from muster_analysis.live import nodes
from muster_proto.hardware_pb2 import Gpu, Machine
from muster_proto.live_pb2 import LiveNode
from muster_worker.hardware.nvidia import Nvidia

# Health changes seldom, and reading it all takes a new process.
INVENTORY_S = 60.0
# After the last look, NVML is left alone again.
LINGER_S = 60.0
FIRST_READING_S = 5.0


class ThisMachine:
    def __init__(self) -> None:
        self._machine = Machine()
        self._readings: list[Gpu] = []
        self._read_at = self._wanted_at = -math.inf
        self._thread: threading.Thread | None = None
        self._starting, self._known = threading.Lock(), threading.Event()

    def ask(self) -> None:
        with self._starting:
            self._wanted_at = time.monotonic()
            if not (self._thread and self._thread.is_alive()):
                self._known.clear()
                self._thread = threading.Thread(target=lambda: asyncio.run(self._read()))
                self._thread.daemon = True
                self._thread.start()

    def node(self) -> LiveNode:
        self._known.wait(FIRST_READING_S)
        self._known.set()  # a slow driver is waited for once
        node = nodes.of_machine(places.host_name(), self._machine)
        node.state, node.local = "idle", True
        readings = {reading.index: reading for reading in self._readings}
        for gpu in node.gpus:
            if reading := readings.get(gpu.index):
                gpu.free = not gpu.fault
                nodes.add_reading(gpu, reading, time.monotonic() - self._read_at)
                nodes.set_processes(gpu, reading.holders)
        return node

    async def _read(self) -> None:
        hardware = Nvidia()
        while time.monotonic() - self._wanted_at < LINGER_S:
            self._machine = await hardware.inventory()
            if not self._machine.gpus:
                self._known.set()
            following = asyncio.create_task(self._follow(hardware))
            await asyncio.sleep(INVENTORY_S)
            following.cancel()
            await asyncio.wait([following])

    async def _follow(self, hardware: Nvidia) -> None:
        async with contextlib.aclosing(hardware.readings()) as updates:
            async for self._readings in updates:
                self._read_at = time.monotonic()
                self._known.set()
