"""Reading the kernel's account of a machine from a built tree."""

import os
import struct

import pytest

from muster_analysis.planning import health
from muster_proto import hardware_pb2 as hw
from muster_worker.hardware import sysfs

BUS_ID = "0000:3b:00.0"
ROOT_PORT = "sys/devices/pci0000:3a/0000:3a:00.0"
SWITCH = f"{ROOT_PORT}/0000:3a:08.0"
GPU = f"{SWITCH}/{BUS_ID}"
PCI_IDS = ("vendor", "device", "subsystem_vendor", "subsystem_device")
ACS, OTHER = 0x000D, 0x0001


class Tree:
    def __init__(self, root):
        self.root = root
        (root / GPU).mkdir(parents=True)
        self.link(f"sys/bus/pci/devices/{BUS_ID}", GPU)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, name, target):
        (self.root / target).mkdir(parents=True, exist_ok=True)
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).symlink_to(self.root / target)

    def read(self):
        machine = hw.Machine(gpus=[hw.Gpu(bus_id=BUS_ID)])
        sysfs.describe_host(machine, self.root)
        return machine

    def gpu_field(self, name):
        gpu = self.read().gpus[0]
        return getattr(gpu, name) if gpu.HasField(name) else None


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path)


def config(*capabilities):
    """A configuration space, from each extended capability's offset, id, successor and control."""
    space = bytearray(4096)
    for offset, kind, following, control in capabilities:
        # The word before the control says what the bridge could do, and here that is everything.
        struct.pack_into("<IHH", space, offset, kind | 1 << 16 | following << 20, 0x7F, control)
    return bytes(space)


def with_acs(control):
    return config((0x100, OTHER, 0x2A0, 0xFFFF), (0x2A0, ACS, 0, control))


@pytest.mark.parametrize(
    ("root_port", "switch", "expected"),
    [
        pytest.param(with_acs(0), with_acs(0x1D), True, id="on in the switch"),
        pytest.param(with_acs(0x01), with_acs(0), True, id="on in the root port"),
        pytest.param(with_acs(0), with_acs(0), False, id="off"),
        pytest.param(config(), bytes(256), False, id="bridges without it"),
        pytest.param(with_acs(0), with_acs(0x1D)[:64], None, id="an unprivileged read"),
        pytest.param(with_acs(0x1D), with_acs(0)[:64], True, id="on in the one that was read"),
        pytest.param(with_acs(0), config((0x100, OTHER, 0x100, 0)), False, id="a list that loops"),
    ],
)
def test_acs(tree, root_port, switch, expected):
    tree.write(f"{ROOT_PORT}/config", root_port)
    tree.write(f"{SWITCH}/config", switch)
    assert tree.gpu_field("acs") is expected


def test_acs_is_unknown_if_a_bridge_cannot_be_read(tree):
    tree.write(f"{ROOT_PORT}/config", with_acs(0))
    assert tree.gpu_field("acs") is None


@pytest.mark.parametrize(
    ("kind", "expected"), [("DMA", True), ("DMA-FQ", True), ("identity", False), (None, None)]
)
def test_the_iommu_counts_only_if_it_translates(tree, kind, expected):
    assert tree.gpu_field("iommu") is False
    tree.link(f"{GPU}/iommu_group", "sys/kernel/iommu_groups/7")
    if kind:  # old kernels do not say
        tree.write("sys/kernel/iommu_groups/7/type", kind)
    assert tree.gpu_field("iommu") is expected


@pytest.mark.parametrize(("written", "expected"), [(0, 0), (1, 1), (-1, None)])
def test_numa_node(tree, written, expected):
    tree.write(f"{GPU}/numa_node", written)
    assert tree.gpu_field("numa_node") == expected


def test_without_sysfs_everything_is_unknown(tmp_path):
    machine = hw.Machine(gpus=[hw.Gpu(bus_id=BUS_ID), hw.Gpu()])
    sysfs.describe_host(machine, tmp_path)
    assert list(machine.gpus) == [hw.Gpu(bus_id=BUS_ID), hw.Gpu()]
    assert not machine.infiniband_read and not machine.HasField("shm_free_bytes")


def test_infiniband_ports_and_what_is_said_of_them(tree):
    for device, state, layer in (("mlx5_0", "4: ACTIVE", "Ethernet"), ("mlx5_1", "1: DOWN", "")):
        tree.link(f"sys/class/infiniband/{device}", f"sys/devices/{device}")
        for name, content in (("state", state), ("link_layer", layer), ("rate", "100 Gb/sec")):
            tree.write(f"sys/devices/{device}/ports/1/{name}", content)
    machine = tree.read()
    assert machine.infiniband_read
    assert [(p.name, p.active, p.link_layer, p.rate) for p in machine.infiniband] == [
        ("mlx5_0:1", True, "Ethernet", "100 Gb/sec"),
        ("mlx5_1:1", False, "", "100 Gb/sec"),
    ]
    machine.memlock_bytes = 64 << 10
    assert [found.code for found in health.examine(machine)] == ["ib-port-down", "ib-memlock"]


def test_shared_memory_is_what_its_file_system_has_free(tree):
    tree.write("dev/shm/file", "")
    disk = os.statvfs(tree.root)
    assert 0 < tree.read().shm_free_bytes <= disk.f_blocks * disk.f_frsize
    machine = hw.Machine(gpus=[hw.Gpu(index=0), hw.Gpu(index=1)], shm_free_bytes=64 << 20)
    assert [found.code for found in health.examine(machine)] == ["shm-too-small"]


@pytest.mark.parametrize(("flags", "codes"), [("fpu", ["iommu-on"]), ("fpu hypervisor", [])])
def test_a_virtual_machine_is_not_told_to_turn_off_its_iommu(tree, flags, codes):
    tree.write("proc/cpuinfo", f"processor\t: 0\nflags\t\t: {flags}")
    tree.write(f"{GPU}/iommu_group/type", "DMA")
    machine = tree.read()
    machine.links.add(pair={"a": 0, "b": 1}, path=hw.PATH_PHB, advertised=True)
    assert [found.code for found in health.examine(machine)] == codes


def test_a_gpu_is_unserved_if_it_has_no_driver_or_was_given_to_this_container(tree):
    tree.write(f"{GPU}/vendor", "0x10de")
    tree.write(f"{GPU}/class", "0x040300")  # a card's audio function
    assert not sysfs.has_unserved_gpu(tree.root)
    tree.write(f"{GPU}/class", "0x030200")
    assert sysfs.has_unserved_gpu(tree.root)
    tree.link(f"{GPU}/driver", "sys/bus/pci/drivers/nvidia")
    tree.write("dev/nvidiactl", "")
    assert not sysfs.has_unserved_gpu(tree.root)
    tree.write("dev/nvidia0", "")
    assert sysfs.has_unserved_gpu(tree.root)


@pytest.mark.parametrize(
    ("cpu", "default"),
    [
        ("vendor_id\t: GenuineIntel\nflags\t: fpu", hw.PATH_PXB),
        ("Features\t: fp\nCPU implementer\t: 0x41", hw.PATH_PXB),
        ("vendor_id\t: AuthenticAMD\nflags\t: fpu", hw.PATH_UNKNOWN),
        ("vendor_id\t: GenuineIntel\nflags\t: fpu hypervisor", hw.PATH_UNKNOWN),
    ],
)
def test_nccls_default_p2p_level_follows_the_processor(tree, cpu, default):
    tree.write("proc/cpuinfo", f"processor\t: 0\n{cpu}\n\nprocessor\t: 1")
    assert tree.read().nccl_p2p_default == default


def test_an_efa_device_is_told_from_infiniband(tree):
    for name, driver, layer in (
        ("mlx5_0", "mlx5_core", "InfiniBand"),
        ("rdmap0", "efa", "Unknown"),
    ):
        tree.write(f"sys/class/infiniband/{name}/ports/1/link_layer", layer)
        tree.link(f"sys/class/infiniband/{name}/device/driver", f"sys/bus/pci/drivers/{driver}")
    assert [port.link_layer for port in tree.read().infiniband] == ["InfiniBand", "EFA"]


def link_behind_switches(tree, path, chains):
    """Each chain lists the switches above one GPU, from the CPU down, as a bus and PCI ids."""
    machine = hw.Machine(links=[hw.Link(pair={"a": 0, "b": 1}, path=path)])
    for index, chain in enumerate(chains):
        folder = f"sys/devices/pci0000:00/0000:00:{chain[0][0]}.0"
        for place, (bus, ids) in enumerate(chain, 1):
            folder += f"/0000:{bus}:00.0"
            for name, value in zip(PCI_IDS, ids.split(), strict=True):
                tree.write(f"{folder}/{name}", f"0x{value}")
            folder += f"/0000:f{place}:0{index}.0"
        gpu = machine.gpus.add(index=index, bus_id=f"0000:e{index}:00.0")
        tree.link(f"sys/bus/pci/devices/{gpu.bus_id}", f"{folder}/{gpu.bus_id}")
    sysfs.describe_host(machine, tree.root)
    return machine.links[0]


@pytest.mark.parametrize(
    ("outer", "inner", "seen"),
    [
        ("1000 c010 1000 a096", "1000 c010 1000 a064", hw.PATH_PIX),
        ("1000 c030 1000 0072", "1000 c030 1000 100b", hw.PATH_PIX),
        ("1000 c030 1000 0072", "1000 c030 1000 0072", hw.PATH_UNKNOWN),
        ("10b5 8796 10b5 8796", "10b5 8747 10b5 8747", hw.PATH_UNKNOWN),
    ],
)
def test_nccl_takes_the_two_levels_of_a_broadcom_switch_for_one(tree, outer, inner, seen):
    chains = [[("01", outer), (bus, inner)] for bus in ("02", "03")]
    link = link_behind_switches(tree, hw.PATH_PXB, chains)
    assert (link.path, link.nccl_path) == (hw.PATH_PXB, seen)


@pytest.mark.parametrize(
    ("path", "seen"), [(hw.PATH_NODE, hw.PATH_PXB), (hw.PATH_NVL, hw.PATH_UNKNOWN)]
)
def test_a_cable_between_two_switches_is_a_path_for_nccl(tree, path, seen):
    tree.write("sys/kernel/pci_switch_link/virtual_switch_links/0000:01:00.0/0000:02:00.0", "")
    chains = [[(bus, "1000 c030 1000 0072")] for bus in ("01", "02")]
    assert link_behind_switches(tree, path, chains).nccl_path == seen
