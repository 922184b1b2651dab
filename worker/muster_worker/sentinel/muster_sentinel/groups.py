"""The rank's process groups: who is in each, and which backend serves it. All is private API."""

from __future__ import annotations

import array
import collections
import inspect
import sys
import time
import zlib
from typing import Any, NamedTuple

_CLASSES = {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}
UNDERSTOOD = frozenset(_CLASSES.values())

# By name: when torch began to make the group, and whether it is a world of its own.
_made: dict[str, tuple[int, bool]] = {}


class Group(NamedTuple):
    name: str
    # The same on all members, and unlike any other group's. Names alone are shared.
    key: str
    # In the order of their places in the group.
    ranks: list[int]
    # Whether `ranks` cannot be trusted to be the job's.
    outside: bool
    backends: frozenset[str]
    # The recorder's older entries belong to an earlier group of this name.
    since_ns: int


# A peer may still wait in one of these.
destroyed: collections.deque[Group] = collections.deque(maxlen=16)


def c10d() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]


def note_making(helper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """torch's helper gets no ranks for a world, as from a trainer that links up with a server."""
    given = inspect.signature(helper).bind(*args, **kwargs).arguments
    ranks = given.get("global_ranks_in_group", given.get("group_ranks"))
    name = given["group_name"] or str(c10d()._group_count)
    if not c10d().is_initialized():
        _made.clear()
        destroyed.clear()
    if name not in c10d()._pg_names.values():
        _made[name] = time.time_ns(), not ranks


def members(group: Any) -> list[int]:
    return sorted(c10d()._pg_group_ranks.get(group, ()))


def counts(single: set[tuple[str, int]]) -> dict[str, int]:
    """How many operations each group has begun. Gloo counts sends and receives too.

    A group with two backends gives NCCL's count, and Gloo's under its name and "/gloo". Those with
    one are remembered in `single`, since asking costs more than counting.
    """
    found = {}
    for group, name in list(c10d()._pg_names.items()):
        found[name] = _count(group)
        if (name, id(group)) in single:
            continue
        if len(served := _backends(group)) > 1 and "gloo" in served:
            found[f"{name}/gloo"] = _count(served["gloo"])
        else:
            single.add((name, id(group)))
    return found


def live() -> list[Group]:
    """new_group lists a group's members a moment after its name."""
    names, listed = list(c10d()._pg_names.items()), c10d()._pg_group_ranks
    return [describe(g) for g, name in names if g in listed or _made.get(name, (0, False))[1]]


def describe(group: Any) -> Group:
    names, world = c10d()._pg_names, c10d().GroupMember.WORLD
    name, places = names.get(group, ""), c10d()._pg_group_ranks.get(group, {})
    ranks = sorted(places, key=places.get)
    since_ns, own_world = _made.get(name) or (_made.get(names.get(world), (0,))[0], False)
    outside = group is not world and (own_world or not _is_part_of(group, places, world))
    key = name if group is world else f"{name}@{zlib.crc32(array.array('q', ranks)):08x}"
    return Group(name, key, ranks, outside, frozenset(_backends(group)), since_ns)


def timeout_of(group: Any) -> Any:
    try:
        return group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return None


def _is_part_of(group: Any, places: dict[int, int], world: Any) -> bool:
    fits = len(places) == group.size() and max(places, default=0) < world.size()
    return bool(fits and places.get(world.rank()) == group.rank())


def _backends(group: Any) -> dict[str, Any]:
    """By class, since a variable can put another implementation behind the name "nccl"."""
    try:
        served = [group._get_backend(device) for device in group._device_types]
    except AttributeError:  # before torch 2.1
        return {str(c10d()._pg_map.get(group, ["gloo"])[0]): group}
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps them. The fake backend never waits for anyone.
    kinds = {type(getattr(one, "wrapped_pg", one)).__name__: one for one in served or [group]}
    return {_CLASSES.get(k, k): one for k, one in kinds.items() if k != "FakeProcessGroup"}


def _count(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0  # a backend that does not count
