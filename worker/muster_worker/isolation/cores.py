"""Which cores a job gets: free ones, nearest to its GPUs."""

import collections
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Core(NamedTuple):
    """What Linux calls a CPU, so one hardware thread."""

    number: int
    numa_node: int | None
    # The lowest number among the threads of its physical core.
    first_sibling: int


def usable(root: Path = Path("/")) -> list[Core]:
    found = []
    for number in sorted(os.sched_getaffinity(0)):
        folder = root / f"sys/devices/system/cpu/cpu{number}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), None)
        siblings = folder / "topology/thread_siblings_list"
        listed = siblings.read_text() if siblings.exists() else str(number)
        found.append(Core(number, node, int(listed.replace("-", ",").split(",")[0])))
    return found


def choose(
    count: int, cores: Iterable[Core], near: Sequence[int], taken: Iterable[int]
) -> list[int]:
    """`near` has the NUMA node of each GPU, and each gets an equal part.

    The scheduler has seen to it that enough are free, but a job that is just ending may still be
    among the `taken`. So those come last, and are not refused.
    """
    users = collections.Counter(taken)
    left, chosen = sorted(cores, key=lambda core: (core.first_sibling, core.number)), []
    for place in range(min(count, len(left))):
        node = near[place * len(near) // count] if near else None
        best = min(left, key=lambda core: (users[core.number], core.numa_node != node))
        left.remove(best)
        chosen.append(best.number)
    return sorted(chosen)
