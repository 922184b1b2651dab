"""What the kernel says of PCIe, InfiniBand and the host's limits."""

import contextlib
import os
import re
import resource
import struct
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_worker import logind

_BRIDGE = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_EXTENDED_CAPABILITIES = 0x100
_ACS_CAPABILITY = 0x000D
# Source validation, which is NVIDIA's own test, and the redirection of requests and completions.
_ACS_DIVERTS = 0x01 | 0x04 | 0x08


def describe_host(machine: hw.Machine, root: Path = Path("/")) -> None:
    machine.cpus = len(os.sched_getaffinity(0))
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    machine.memlock_bytes = -1 if limit == resource.RLIM_INFINITY else limit
    with contextlib.suppress(OSError):
        shm = os.statvfs(root / "dev/shm")
        machine.shm_free_bytes = shm.f_bavail * shm.f_frsize
    machine.shm_removed_at_logout = logind.removes_ipc(root, os.getuid())
    with contextlib.suppress(OSError), open(root / "proc/cpuinfo") as cpus:
        flags = next((line for line in cpus if line.startswith("flags")), "")
        machine.virtual_machine = "hypervisor" in flags.split()
    machine.infiniband_read = (root / "sys/class").is_dir()
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        machine.infiniband.add(
            name=f"{port.parents[1].name}:{port.name}",
            active=_read(port / "state").endswith("ACTIVE"),
            link_layer=_read(port / "link_layer"),
            rate=_read(port / "rate"),
        )
    for gpu in machine.gpus:
        device = root / "sys/bus/pci/devices" / gpu.bus_id
        if gpu.bus_id and device.exists():
            _describe_gpu(gpu, device)


def has_unserved_gpu(root: Path = Path("/")) -> bool:
    """Whether there is an NVIDIA GPU that this system should be able to use.

    A container that was given none still sees the host's, bound to their driver.
    """
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    return any(
        _read(device / "vendor") == "0x10de"
        and _read(device / "class").startswith("0x03")
        and not (device / "driver").exists()
        for device in root.glob("sys/bus/pci/devices/*")
    )


def _describe_gpu(gpu: hw.Gpu, device: Path) -> None:
    if (node := _read(device / "numa_node")).isdigit():
        gpu.numa_node = int(node)
    if not (device / "iommu_group").exists():
        gpu.iommu = False
    elif kind := _read(device / "iommu_group/type"):
        gpu.iommu = kind.startswith("DMA")
    bridges = [folder for folder in device.resolve().parents if _BRIDGE.fullmatch(folder.name)]
    answers = [_acs_is_on(bridge / "config") for bridge in bridges]
    if any(answers) or None not in answers:
        gpu.acs = any(answers)


def _acs_is_on(config: Path) -> bool | None:
    try:
        space = config.read_bytes()
    except OSError:
        return None
    if len(space) < _EXTENDED_CAPABILITIES:
        return None  # without CAP_SYS_ADMIN, reads stop at 64 bytes in silence
    offset, seen = _EXTENDED_CAPABILITIES, set()
    while _EXTENDED_CAPABILITIES <= offset <= len(space) - 8 and offset not in seen:
        seen.add(offset)
        header, _, control = struct.unpack_from("<IHH", space, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(control & _ACS_DIVERTS)
        offset = header >> 20 & 0xFFC
    return False


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
