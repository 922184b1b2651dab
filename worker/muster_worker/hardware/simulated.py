"""A machine file's GPUs. This is their inventory; programs/simulated.py has the copies."""

import asyncio
import contextlib
import hashlib
import json
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path
from typing import Any

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends, nominal_gbps, nominal_host_gbps
from muster_proto.specs import SHELL_MACHINE
from muster_worker.hardware.machine_file import GpuFault, read_machine_file


class Simulated:
    simulated = True

    def __init__(self, path: Path, twin: str = "") -> None:
        """Each `twin` is another machine of the same build. Raises FileError."""
        self._file = read_machine_file(path)
        # Runs that name the same file share its GPUs. An edit makes it another machine.
        seed = f"{path.resolve()!r} {twin} {self._file.model_dump_json()}"
        self.identity = hashlib.sha256(seed.encode()).hexdigest()[:24]
        self.shell_env = {SHELL_MACHINE: json.dumps([str(path.resolve()), twin])}
        self._uuids = [
            f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'{self.identity} {index}')}"
            for index in range(len(self._file.links))
        ]
        for fault in self._file.faults:
            fault.when_exists = fault.when_exists and os.path.abspath(fault.when_exists)
        self.simulation: dict[str, Any] | None = {
            "uuids": self._uuids,
            "device_files": self._file.device_files,
            "faults": [fault.model_dump() for fault in self._file.faults],
            "links": [
                {
                    "pair": ends(link),
                    "path": link.path,
                    "advertised": link.advertised,
                    "direct_gbps": nominal_gbps(link),
                    "host_gbps": nominal_host_gbps(link),
                }
                for link in self._file.pairs()
            ],
        }

    async def inventory(self, *, patient: bool = True) -> hw.Machine:
        machine = hw.Machine(simulated=True, driver="simulated", links=self._file.pairs())
        machine.cpus = len(os.sched_getaffinity(0))
        machine.nccl_p2p_default = hw.PATH_SYS  # its collectives use every pair that offers P2P
        memory = int(self._file.memory_gib * 2**30)
        for index, name in enumerate(self._uuids):
            machine.gpus.add(index=index, uuid=name, model=self._file.model, memory_bytes=memory)
        for gpu, file in zip(machine.gpus, self._file.device_files, strict=False):
            gpu.device_file = file
        for fault in self._file.faults:
            begun = not fault.when_exists or os.path.exists(fault.when_exists)
            for index in fault.gpus if begun and isinstance(fault, GpuFault) else ():
                gpu = machine.gpus[index]
                if fault.kind == "gpu-busy":
                    gpu.holders.add(command="a simulated process", memory_bytes=memory // 2)
                elif fault.kind == "gpu-idle":
                    gpu.utilisation_percent = 0
                elif fault.kind == "gpu-ecc":
                    gpu.uncorrected_errors = 1
                else:
                    gpu.lost = "it has fallen off the bus"
        return machine

    async def health(self, indices: Sequence[int]) -> AsyncGenerator[list[hw.Gpu], None]:
        # A real GPU announces its fault. Here a file that begins one must be looked for.
        watched = any(fault.when_exists for fault in self._file.faults)
        while True:
            yield [gpu for gpu in (await self.inventory()).gpus if gpu.index in indices]
            await asyncio.sleep(0.1 if watched else 2.0)

    async def readings(self) -> AsyncGenerator[list[hw.Gpu], None]:
        while True:
            yield list((await self.inventory()).gpus)
            await asyncio.sleep(2.0)

    async def memory_held(
        self, index: int, pids: Callable[[], set[int]]
    ) -> AsyncGenerator[int, None]:
        """The private host memory of the largest process stands in."""
        while True:
            yield max(map(_private_bytes, pids()), default=0)
            await asyncio.sleep(0.5)


def _private_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0
