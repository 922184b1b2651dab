"""How much P2P is safe on a set of links."""

from collections.abc import Iterable, Mapping

from muster_proto import hardware_pb2 as hw
from muster_proto.links import FAULTY

DISABLE, LEVEL = "NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL"

# NCCL's levels, nearest first. A reach is an index into them: P2P is on up to and including it.
LEVELS = ("LOC", "NVL", "PIX", "PXB", "PHB", "SYS")
OFF, EVERYWHERE = 0, len(LEVELS) - 1

_DISTANCES = {
    hw.PATH_NVL: 1,
    hw.PATH_PIX: 2,
    hw.PATH_PXB: 3,
    hw.PATH_PHB: 4,
    hw.PATH_NODE: 4,  # NCCL has no such level
    hw.PATH_SYS: 5,
}
_OLD_LEVELS = {"0": "LOC", "1": "PIX", "2": "PXB", "3": "PHB", "4": "SYS", "NVB": "NVL"}


def distance(link: hw.Link) -> int:
    """The nearest level that turns this link's P2P on. An unread path could be any PCIe level."""
    return _DISTANCES.get(link.path, LEVELS.index("PIX"))


def offers_p2p(link: hw.Link) -> bool:
    refused = link.HasField("advertised") and not link.advertised
    return not refused and link.state != hw.LINK_STATE_NOT_ADVERTISED


def safe_reach(links: Iterable[hw.Link]) -> int | None:
    """The level of the farthest pair nearer than every faulty one; None if none is faulty."""
    links = list(links)
    faulty = [distance(link) for link in links if link.state in FAULTY]
    if not faulty:
        return None
    nearer = [distance(k) for k in links if offers_p2p(k) and distance(k) < min(faulty)]
    return max(nearer, default=OFF)


def settings_for(reach: int | None) -> dict[str, str]:
    if reach is None:
        return {}
    return {DISABLE: "1"} if reach == OFF else {LEVEL: LEVELS[reach]}


def reach_of(env: Mapping[str, str]) -> int | None:
    """The reach that NCCL reads from these variables; None if it would use its default."""
    if env.get(DISABLE, "").strip() == "1":
        return OFF
    level = env.get(LEVEL, "")
    level = _OLD_LEVELS.get(level, level)
    return LEVELS.index(level) if level in LEVELS else None


def chosen_by_user(env: Mapping[str, str]) -> bool:
    return bool(env.get(DISABLE) or env.get(LEVEL))


def exposed(links: Iterable[hw.Link], env: Mapping[str, str]) -> list[hw.Link]:
    """Faulty links on which NCCL may use P2P. Its default level varies, so it protects none."""
    reach = reach_of(env)
    return [k for k in links if k.state in FAULTY and (reach is None or distance(k) <= reach)]
