"""Ending every process of a job: ask the ranks once, wait, and then kill all that is left."""

import json
import os
import signal
from collections.abc import Callable, Collection

from muster_worker.sentinel.muster_sentinel import record
from muster_worker.shim.processes import Tree, is_alive, read_proc, send

# For wrappers, helpers and the launcher, once the ranks have gone.
LEFTOVER_GRACE_S = 1.0
# Linux's __WALL.
_ANY_KIND_OF_CHILD = 0x40000000


def descendants() -> list[int]:
    """Orphans are among them, because the shim adopts them."""
    return [pid for pid in _own_tree().below(os.getpid()) if is_alive(pid)]


def _own_tree() -> Tree:
    """Reading every process of a busy node takes long, and after most jobs none is left to find."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _ANY_KIND_OF_CHILD)
    except ChildProcessError:
        return Tree()
    return Tree().refresh()


def rank_processes(folder: str, leaders: Collection[int]) -> dict[int, bool]:
    """Whom a signal for the ranks should go to, and whether each is already exiting.

    That is the training process itself where the sentinel has found it, not its wrapper or its
    loader workers: a checkpoint handler must run once, with its workers alive. Elsewhere it is
    the outermost process that has loaded torch, or else the leader's whole process group, given
    as a negative pid.
    """
    tree = _own_tree()
    ours, beats = set(tree.below(os.getpid())), {}
    for pid in ours.intersection(record.pids_in(folder)):
        try:
            beat = dict(
                json.loads((record.read(f"{folder}/{pid}{record.SUFFIX}") or (0, b"{}"))[1])
            )
        except (ValueError, TypeError, RecursionError):
            beat = {}
        beats[pid] = beat
    targets = {pid for pid, beat in beats.items() if beat.get("joining")}
    for leader in ours.intersection(leaders):  # the pid of one that has gone may be anyone's
        family = {leader, *tree.below(leader)}
        if not family & targets:
            targets |= family & set(beats) or _outermost_with_torch(tree, leader) or {-leader}
    return {pid: "finished_at" in beats.get(pid, ()) for pid in targets if is_alive(abs(pid))}


def _outermost_with_torch(tree: Tree, leader: int) -> set[int]:
    found: set[int] = set()
    inner: set[int] = set()
    for pid in (leader, *tree.below(leader)):
        if pid not in inner and b"/libtorch" in read_proc(f"/proc/{pid}/maps"):
            found.add(pid)
            inner.update(tree.below(pid))
    return found


class Teardown:
    """Call `advance` until it says that it is over. The `copier` still has output to write."""

    def __init__(
        self,
        ranks: Collection[int],
        spare: Collection[int],
        copier: int,
        kill_cgroup: Callable[[], None],
        patience_s: float,
        deadline: float,
    ) -> None:
        self._ranks, self._spare, self._kill_cgroup = ranks, spare, kill_cgroup
        self._copier, self._patience_s = copier, patience_s
        self._deadline = deadline
        self._swept_at: float | None = None
        self.survivors: list[int] = []

    def hurry(self, deadline: float) -> None:
        self._deadline = min(self._deadline, deadline)

    def advance(self, now: float) -> bool:
        if self._swept_at is None:
            self._ranks = [pid for pid in self._ranks if is_alive(abs(pid))]
            if now < self._deadline and self._ranks:
                return False
            send(self._ranks, signal.SIGKILL)
            # The launcher is spared, to record the exits and to finish --tee's output. So is a
            # container's runtime, without which the others lose their files.
            others = [pid for pid in descendants() if pid not in (*self._spare, self._copier)]
            send(others, signal.SIGTERM)
            send(others, signal.SIGCONT)
            self._swept_at = now
        self.survivors = [pid for pid in descendants() if pid != self._copier]
        if now >= self._swept_at + LEFTOVER_GRACE_S:
            self._kill_cgroup()
            send(self.survivors, signal.SIGKILL)
        return not self.survivors or now >= self._swept_at + LEFTOVER_GRACE_S + self._patience_s
