"""The meaning of a link's fields."""

import re

from muster_proto import hardware_pb2 as hw

# No absolute speed works as a threshold: whole machines run well at 0.4 GB/s. Against the same
# pair through the host, broken pairs ran at up to 0.2 and a degraded working one at 0.45.
SLOW_RATIO = 0.3

FAULTY = (hw.LINK_STATE_SLOW, hw.LINK_STATE_CORRUPT, hw.LINK_STATE_HUNG)

# The link layer of AWS's Elastic Fabric Adapter, which the kernel lists among InfiniBand devices.
EFA = "EFA"

_PATHS = {
    "PIX": hw.PATH_PIX,
    "PXB": hw.PATH_PXB,
    "PHB": hw.PATH_PHB,
    "NODE": hw.PATH_NODE,
    "SYS": hw.PATH_SYS,
    "SOC": hw.PATH_SYS,  # the name in old drivers
}
_PCIE_GBPS = {hw.PATH_PIX: 13.0, hw.PATH_PXB: 11.5, hw.PATH_PHB: 10.0, hw.PATH_NODE: 8.8}


def ends(link: hw.Link) -> tuple[int, int]:
    return link.pair.a, link.pair.b


def has_efa(machine: hw.Machine) -> bool:
    return any(port.active and port.link_layer == EFA for port in machine.infiniband)


def link_from_cell(a: int, b: int, cell: str) -> hw.Link | None:
    """The link that a cell of `nvidia-smi topo -m` describes, or None if it describes none."""
    link = hw.Link()
    link.pair.a, link.pair.b = sorted((a, b))
    if match := re.fullmatch(r"NV([1-9]\d?)", cell):
        link.path, link.nvlinks = hw.PATH_NVL, int(match[1])
    elif cell in _PATHS:
        link.path = _PATHS[cell]
    else:
        return None
    return link


def cell_of(link: hw.Link) -> str:
    if link.path == hw.PATH_NVL:
        return f"NV{link.nvlinks}"
    return "?" if link.path == hw.PATH_UNKNOWN else hw.Path.Name(link.path).removeprefix("PATH_")


def nominal_gbps(link: hw.Link) -> float:
    """A typical direct speed, which only has to put unmeasured links in the right order."""
    if link.path == hw.PATH_NVL:
        return 23.0 * max(link.nvlinks, 1)
    return _PCIE_GBPS.get(link.path, 7.7)


def nominal_host_gbps(link: hw.Link) -> float:
    return 0.5 * _PCIE_GBPS.get(link.path, 10.0 if link.path == hw.PATH_NVL else 7.7)
