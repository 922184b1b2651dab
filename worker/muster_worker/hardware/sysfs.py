"""What the kernel says of PCIe, InfiniBand and the host's limits."""

import contextlib
import itertools
import os
import re
import resource
import struct
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_proto.links import EFA, ends
from muster_worker.hardware import logind

_BRIDGE = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_EXTENDED_CAPABILITIES = 0x100
_ACS_CAPABILITY = 0x000D
# Source validation, which is NVIDIA's own test, and the redirection of requests and completions.
_ACS_DIVERTS = 0x01 | 0x04 | 0x08
# With these no version of NCCL uses P2P through the CPU: Intel, Zhaoxin and ARM.
_KEEPS_TO_SWITCHES = re.compile(r"GenuineIntel|CentaurHauls|Shanghai|CPU implementer")
# Broadcom switches show themselves as two levels, which NCCL merges. The outer one's vendor, device
# and subsystem, less the last three digits, and the inner one's.
_BROADCOM_LEVELS = {("1000c0101000a", "1000c0101000a"), ("1000c03010000", "1000c03010001")}


def describe_host(machine: hw.Machine, root: Path = Path("/")) -> None:
    machine.cpus = len(os.sched_getaffinity(0))
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    machine.memlock_bytes = -1 if limit == resource.RLIM_INFINITY else limit
    with contextlib.suppress(OSError):
        shm = os.statvfs(root / "dev/shm")
        machine.shm_free_bytes = shm.f_bavail * shm.f_frsize
    machine.shm_removed_at_logout = logind.removes_ipc(root, os.getuid())
    with contextlib.suppress(OSError), open(root / "proc/cpuinfo") as cpus:
        first_cpu = "".join(itertools.takewhile(str.strip, cpus))
        machine.virtual_machine = "hypervisor" in first_cpu.split()
        # Clouds give NCCL a topology file, with other paths than a virtual machine shows.
        if _KEEPS_TO_SWITCHES.search(first_cpu) and not machine.virtual_machine:
            machine.nccl_p2p_default = hw.PATH_PXB
    machine.infiniband_read = (root / "sys/class").is_dir()
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        efa = (port.parents[1] / "device/driver").resolve().name == "efa"
        machine.infiniband.add(
            name=f"{port.parents[1].name}:{port.name}",
            active=_read(port / "state").endswith("ACTIVE"),
            link_layer=EFA if efa else _read(port / "link_layer"),
            rate=_read(port / "rate"),
        )
    switches = {}
    for gpu in machine.gpus:
        device = root / "sys/bus/pci/devices" / gpu.bus_id
        if gpu.bus_id and device.exists():
            _describe_gpu(gpu, device)
            switches[gpu.index] = _switches_above(device)
    for link in machine.links:
        a, b = (switches.get(index, []) for index in ends(link))
        if a and b and (path := _path_through_switches(a, b, root)) and path < link.path:
            link.nccl_path = path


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
    answers = [_acs_is_on(bridge / "config") for bridge in _bridges_above(device)]
    if any(answers) or None not in answers:
        gpu.acs = any(answers)


def _bridges_above(device: Path) -> list[Path]:
    return [folder for folder in device.resolve().parents if _BRIDGE.fullmatch(folder.name)]


def _switches_above(device: Path) -> list[str]:
    """Their addresses as NCCL counts them, from the CPU down."""
    names, outer = [], ""
    # A switch is two bridges, and is known by the upper one.
    for switch in reversed(_bridges_above(device)[1::2]):
        parts = ("vendor", "device", "subsystem_vendor", "subsystem_device")
        kind = "".join(_read(switch / part).removeprefix("0x") for part in parts)[:-3]
        if (outer, kind) in _BROADCOM_LEVELS:
            outer = ""
        else:
            names.append(switch.name)
            outer = kind
    return names


def _path_through_switches(a: list[str], b: list[str], root: Path) -> hw.Path.ValueType:
    if a[-1] == b[-1]:
        return hw.PATH_PIX
    # Broadcom's driver lists the cables that join two switches, which NCCL takes for a path.
    cables = root / "sys/kernel/pci_switch_link/virtual_switch_links"
    joined = any(os.path.exists(cables / ours / theirs) for ours, theirs in itertools.product(a, b))
    return hw.PATH_PXB if joined else hw.PATH_UNKNOWN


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
