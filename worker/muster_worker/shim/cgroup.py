"""A cgroup for each job, where systemd has delegated a subtree. Failures raise OSError.

The kernel enables no controller below a cgroup that has processes of its own. So the worker and
its shims live in a leaf, and the jobs' cgroups are beside that.
"""

import contextlib
import os
from pathlib import Path

WORKER = "worker"


def own_cgroup() -> Path | None:
    """This process's folder in the version 2 hierarchy."""
    try:
        own = [n[3:] for n in Path("/proc/self/cgroup").read_text().splitlines() if n[:3] == "0::"]
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except FileNotFoundError:
        return None
    for fields in mounts:
        if own and "cgroup2" in fields and own[0].startswith(fields[3]):
            return Path(fields[4], own[0].removeprefix(fields[3]).lstrip("/"))
    return None


def is_delegated(folder: Path) -> bool:
    """Root can write anywhere, so for root only systemd's mark counts as leave."""
    for name in ("user.delegate", "trusted.delegate"):
        with contextlib.suppress(OSError):
            return os.getxattr(folder, name) == b"1"
    return False


def create(name: str) -> Path | None:
    """None if this process has no subtree to manage."""
    own = own_cgroup()
    root = own.parent if own and own.name == WORKER else own
    if root is None or not is_delegated(root):
        return None
    (root / name).mkdir(exist_ok=True)
    return root / name


def move_to_leaf() -> None:
    if leaf := create(WORKER):
        join(leaf)


def join(folder: Path) -> None:
    (folder / "cgroup.procs").write_text("0")


def kill(folder: Path) -> None:
    """Unlike a walk of the tree, this cannot be outrun by forking. It came with Linux 5.14."""
    if (folder / "cgroup.kill").exists():
        (folder / "cgroup.kill").write_text("1")
