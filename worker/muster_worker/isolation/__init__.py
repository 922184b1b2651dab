"""Holding a service's jobs to their GPUs, cores and memory."""

import dataclasses
import os
from collections.abc import Collection, Sequence

from muster_proto import hardware_pb2 as hw
from muster_worker.isolation import scopes
from muster_worker.shim.messages import Bounds
from muster_worker.shim_process import Confinement

# The rest is for the kernel, the daemons and whoever logs in.
JOBS_PART_OF_MEMORY = 0.95


@dataclasses.dataclass
class Isolator:
    abilities: scopes.Abilities
    split_by_gpu: bool = False
    # The latest that was described.
    machine: hw.Machine = dataclasses.field(default_factory=hw.Machine)

    def describe(self, machine: hw.Machine) -> None:
        """Add to an inventory what is enforced. That is then what `confine` does."""
        gpus = self.abilities.devices
        if unknown := [gpu.index for gpu in machine.gpus if not (gpu.device_file or gpu.lost)]:
            gpus = gpus or f"GPU {unknown[0]} has no known device file"
        isolation = machine.isolation
        for bound, why_not in (
            (isolation.gpus, gpus),
            (isolation.cpus, self.abilities.cpuset),
            (isolation.memory, self.abilities.memory),
        ):
            bound.enforced, bound.reason = not why_not, why_not
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        isolation.memory_bytes = int(memory * JOBS_PART_OF_MEMORY) >> 20 << 20
        isolation.split_by_gpu = self.split_by_gpu
        if not (machine.driver_error and self.machine.gpus):  # another job may be about to launch
            self.machine.CopyFrom(machine)

    def confine(
        self, gpus: Collection[int], cores: Sequence[int] = (), memory_bytes: int = 0
    ) -> Confinement:
        """Raises OSError."""
        isolation = self.machine.isolation
        bounds = Bounds(
            cores=list(cores),
            cpuset=bool(cores) and isolation.cpus.enforced,
            memory_bytes=memory_bytes if isolation.memory.enforced else 0,
        )
        if isolation.gpus.enforced:
            files = {gpu.index: gpu.device_file for gpu in self.machine.gpus if gpu.device_file}
            policy = scopes.only_gpus([files[gpu] for gpu in gpus if gpu in files], files.values())
            return Confinement(bounds, scopes.command(policy), sorted(gpus))
        limited = bounds["cpuset"] or bounds["memory_bytes"]
        return Confinement(bounds, scopes.command() if limited else ())
