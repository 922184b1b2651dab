"""The process tree, from /proc."""

import contextlib
import os
from collections.abc import Iterable


def stat_fields(pid: int, thread: int | None = None) -> list[bytes]:
    """The fields after the command's name, from the state on. Empty if the process has gone."""
    path = f"/proc/{pid}/stat" if thread is None else f"/proc/{pid}/task/{thread}/stat"
    return read_proc(path).rpartition(b")")[2].split()


def read_proc(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def is_alive(pid: int) -> bool:
    fields = stat_fields(pid)
    # A leader that has exited is a zombie while its other threads still hold the GPU.
    return bool(fields) and (fields[0] not in (b"Z", b"X") or int(fields[17]) > 1)


def session(pid: int) -> int:
    return int(b"".join(stat_fields(pid)[3:4]) or 0)


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def send(pids: Iterable[int], number: int) -> None:
    """A negative pid is a process group."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


class Tree:
    """Who is whose child. It remembers, so that a look at thousands of processes stays cheap."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}

    def refresh(self) -> "Tree":
        pids = all_pids()
        known, self._parents, self._children = self._parents, {}, {}
        for pid in pids:
            parent = known.get(pid)
            if parent is None or (parent and parent not in pids):
                fields = stat_fields(pid)
                parent = int(fields[1]) if fields else 0
            self._parents[pid] = parent
            self._children.setdefault(parent, []).append(pid)
        return self

    def below(self, root: int) -> list[int]:
        """Every descendant, parents before their children."""
        found = list(self._children.get(root, ()))
        seen = {root, *found}
        for pid in found:
            children = [child for child in self._children.get(pid, ()) if child not in seen]
            seen.update(children)
            found += children
        return found
