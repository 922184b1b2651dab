"""How much P2P is safe on a set of links, and how much NCCL would use by itself."""

import re
from collections.abc import Iterable, Mapping

from muster_proto import hardware_pb2 as hw
from muster_proto.links import FAULTY

DISABLE, LEVEL = "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"

# NCCL's levels, nearest first. A reach is an index into them: P2P is on up to and including it.
LEVELS = ("LOC", "NVL", "PIX", "PXB", "PHB", "SYS")
OFF, SWITCHES, EVERYWHERE = 0, LEVELS.index("PXB"), len(LEVELS) - 1

_DISTANCES = {
    hw.PATH_NVL: 1,
    hw.PATH_PIX: 2,
    hw.PATH_PXB: 3,
    hw.PATH_PHB: 4,
    hw.PATH_NODE: 4,  # NCCL has no such level
    hw.PATH_SYS: 5,
}
# NCCL's other levels admit the same pairs of nvidia-smi's matrix as these.
_IN_BETWEEN = {"NVB": "NVL", "C2C": "NVL", "P2C": "PXB", "PXN": "PXB"}
# Any greater number means the last.
_NUMBERED = ("LOC", "PIX", "PXB", "PHB", "SYS")
# As C's strtol reads it, which ignores what follows.
_NUMBER = re.compile(r"\s*\+?(?:0[xX](?P<hex>[0-9a-fA-F]{1,16})|(?P<plain>0[0-7]{0,20}|\d{1,18}))")


def distance(link: hw.Link) -> int:
    """The nearest level that turns this link's P2P on. An unread path could be any PCIe level."""
    return _DISTANCES.get(link.nccl_path or link.path, LEVELS.index("PIX"))


def offers_p2p(link: hw.Link) -> bool:
    refused = link.HasField("advertised") and not link.advertised
    return not refused and link.state != hw.LINK_STATE_NOT_ADVERTISED


def narrowest_default(machine: hw.Machine) -> int:
    """The reach that every NCCL has here by itself. A wider level could turn P2P on."""
    return _DISTANCES.get(machine.nccl_p2p_default, SWITCHES)


def widest_default(machine: hw.Machine) -> int:
    """The reach that some NCCL, for some process group, may have here by itself."""
    return _DISTANCES.get(machine.nccl_p2p_default, EVERYWHERE)


def likely_default(machine: hw.Machine, gpus: int) -> int:
    """On AMD processors, NCCL 2.23 and later cross the CPU for two GPUs, and not for more."""
    return widest_default(machine) if gpus <= 2 else narrowest_default(machine)


def safe_reach(machine: hw.Machine, links: Iterable[hw.Link]) -> int | None:
    """The level of the farthest pair nearer than every faulty one; None if none is faulty."""
    links = list(links)
    faulty = [distance(link) for link in links if link.state in FAULTY]
    if not faulty:
        return None
    limit = min(min(faulty) - 1, narrowest_default(machine))
    return max((distance(k) for k in links if offers_p2p(k) and distance(k) <= limit), default=OFF)


def settings_for(reach: int | None) -> dict[str, str]:
    if reach is None:
        return {}
    return {DISABLE: "1"} if reach == OFF else {LEVEL: LEVELS[reach]}


def reach_of(env: Mapping[str, str]) -> int | None:
    """The reach that NCCL reads from these variables; None if it would use its default."""
    if _number(env.get(DISABLE, "")) == 1:
        return OFF
    level = env.get(LEVEL, "")
    if level[:1].isdigit() and (number := _number(level)) is not None:
        level = _NUMBERED[min(number, len(_NUMBERED) - 1)]
    level = _IN_BETWEEN.get(level, level)
    return LEVELS.index(level) if level in LEVELS else None


def _number(value: str) -> int | None:
    if not value.isascii() or not (match := _NUMBER.match(value)):
        return None
    digits = match["hex"] or match["plain"]
    return int(digits, 16 if match["hex"] else 8 if digits[0] == "0" else 10)


def chosen_by_user(env: Mapping[str, str]) -> bool:
    return bool(env.get(DISABLE) or env.get(LEVEL))


def in_use(machine: hw.Machine, links: Iterable[hw.Link], env: Mapping[str, str]) -> list[hw.Link]:
    """The links on which NCCL may use P2P with these variables."""
    reach = reach_of(env)
    reach = widest_default(machine) if reach is None else reach
    return [link for link in links if offers_p2p(link) and distance(link) <= reach]


def exposed(machine: hw.Machine, links: Iterable[hw.Link], env: Mapping[str, str]) -> list[hw.Link]:
    return [link for link in in_use(machine, links, env) if link.state in FAULTY]
