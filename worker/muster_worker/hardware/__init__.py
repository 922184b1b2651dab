"""A node's GPUs: real ones through NVML and sysfs, or simulated ones from a machine file."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # the NVML reader is in this package, and starts faster without protobuf
    from muster_proto.hardware_pb2 import Gpu, Machine
from muster_worker.programs.messages import DeviceOrder


class Hardware(Protocol):
    simulated: bool
    # The same for everyone who uses these GPUs.
    identity: str
    # For the programs' lowest layer, and for nothing above it.
    simulation: dict[str, Any] | None
    # The variables by which a `muster run` in a shell finds the same GPUs.
    shell_env: dict[str, str]

    async def inventory(self, *, patient: bool = True) -> Machine:
        """A job that needs no GPU is not `patient` with a slow driver."""

    def health(self, indices: Sequence[int]) -> AsyncGenerator[list[Gpu], None]:
        """How these GPUs stand, from time to time while a job runs."""

    def readings(self) -> AsyncGenerator[list[Gpu], None]:
        """Every GPU's use, memory, temperature and processes, for as long as someone looks."""

    def memory_held(self, index: int, pids: Callable[[], set[int]]) -> AsyncGenerator[int, None]:
        """How much of this GPU's memory these processes hold, from time to time."""


def program_order(hardware: Hardware, gpus: Sequence[Gpu]) -> DeviceOrder:
    """What a probe or a rehearsal must know of the GPUs that it can see, in CUDA's order."""
    width = "/sys/bus/pci/devices/{}/current_link_width"
    return {
        "simulation": hardware.simulation,
        "gpus": [
            {"index": gpu.index, "uuid": gpu.uuid, "width_file": width.format(gpu.bus_id)}
            for gpu in gpus
        ],
    }
