"""This machine's real GPUs."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from muster_proto.hardware_pb2 import Gpu, Machine
from muster_proto.util import text
from muster_proto.util.timeouts import within
from muster_worker.hardware import sysfs
from muster_worker.hardware.holders import describe_process

# Without persistence mode, the driver takes seconds to wake each GPU.
INVENTORY_S = 120.0
IMPATIENT_S = 3.0


class Nvidia:
    simulated = False
    identity = "nvidia"
    simulation: dict[str, Any] | None = None

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self.shell_env: dict[str, str] = {}
        # NVML also counts the GPUs that this process may not open.
        self._nvml_indices: list[int] = []

    async def inventory(self, *, patient: bool = True) -> Machine:
        limit_s = INVENTORY_S if patient else IMPATIENT_S
        async with contextlib.aclosing(_read_nvml()) as lines:
            try:
                fields = await within(anext(lines), limit_s)
            except asyncio.TimeoutError:
                fields = {"driver_error": f"NVML did not answer in {text.duration(limit_s)}"}
            except StopAsyncIteration:
                fields = {"driver_error": "the process that reads NVML crashed"}
        if fields.pop("no_library", False) and sysfs.has_unserved_gpu(self._root):
            fields["driver_error"] = "there is an NVIDIA GPU, but no libnvidia-ml.so.1"
        self._nvml_indices = fields.pop("nvml_indices", self._nvml_indices)
        machine = json_format.ParseDict(fields, Machine())
        _name_holders(machine.gpus)
        sysfs.describe_host(machine, self._root)
        return machine

    def health(self, indices: Sequence[int]) -> AsyncGenerator[list[Gpu], None]:
        return self._follow(indices)

    async def readings(self) -> AsyncGenerator[list[Gpu], None]:
        if self._nvml_indices:
            every = range(len(self._nvml_indices))
            async with contextlib.aclosing(self._follow(every, "readings")) as updates:
                async for gpus in updates:
                    _name_holders(gpus)
                    yield gpus

    async def memory_held(
        self, index: int, pids: Callable[[], set[int]]
    ) -> AsyncGenerator[int, None]:
        async with contextlib.aclosing(self._follow([index], "readings")) as updates:
            async for gpus in updates:
                own = pids()
                yield sum(h.memory_bytes for gpu in gpus for h in gpu.holders if h.pid in own)

    async def _follow(self, indices: Sequence[int], *mode: str) -> AsyncGenerator[list[Gpu], None]:
        if not self._nvml_indices:  # a restarted worker adopts its jobs first
            await self.inventory()
        known = dict(enumerate(self._nvml_indices))
        ours = {known.get(index, index): index for index in indices}
        async with contextlib.aclosing(_read_nvml(*mode, *map(str, ours))) as lines:
            async for fields in lines:
                gpus = json_format.ParseDict(fields, Machine(), ignore_unknown_fields=True).gpus
                for gpu in gpus:
                    gpu.index = ours[gpu.index]
                yield list(gpus)


def _name_holders(gpus: Iterable[Gpu]) -> None:
    for gpu in gpus:
        for holder in gpu.holders:
            holder.MergeFrom(describe_process(holder.pid))


async def _read_nvml(*arguments: str) -> AsyncGenerator[dict[str, Any], None]:
    process = subprocess.Popen(
        [sys.executable, "-m", "muster_worker.hardware.nvml", *arguments],
        cwd="/",  # nothing in the user's folder may shadow a module
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    reader = asyncio.StreamReader(limit=16 << 20)
    try:
        transport, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), process.stdout
        )
        with contextlib.closing(transport):
            async for line in reader:
                if line.startswith(b"{"):
                    yield json.loads(line)
    finally:
        process.kill()
        # A process that is blocked in the driver outlives SIGKILL, so nothing waits for it here.
        threading.Thread(target=process.wait, daemon=True).start()
