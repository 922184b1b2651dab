"""A cgroup for the job, where this process has been given a subtree to manage."""

import contextlib
import os
from pathlib import Path


def own_cgroup() -> Path | None:
    """This process's folder in the version 2 hierarchy."""
    try:
        own = [n[3:] for n in Path("/proc/self/cgroup").read_text().splitlines() if n[:3] == "0::"]
        mounts = [line.split() for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    except OSError:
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
    parent = own_cgroup()
    if parent is None or not is_delegated(parent):
        return None
    try:
        (parent / name).mkdir()
    except OSError:
        return None
    return parent / name


def join(folder: Path) -> None:
    with contextlib.suppress(OSError):
        (folder / "cgroup.procs").write_text("0")


def kill(folder: Path) -> None:
    """Unlike a walk of the tree, this cannot be outrun by forking."""
    with contextlib.suppress(OSError):
        (folder / "cgroup.kill").write_text("1")


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
