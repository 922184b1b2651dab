"""What git knows of a folder. Each answer is None outside a repository, or without git."""

import os
import subprocess
from collections.abc import Iterable

# A run must not wait long for what only describes it.
DESCRIBE_S = 5.0
LIST_S = 60.0

_UNTRACKED = "ls-files", "-z", "--others", "--exclude-standard"


def top_folder(folder: str) -> str | None:
    top = _git(folder, "rev-parse", "--show-toplevel")
    return top and top.removesuffix("\n")


def is_ignored(folder: str) -> bool:
    return _git(folder, "check-ignore", "--quiet", ".") is not None


def commit(folder: str) -> str | None:
    found = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
    return found and found.strip()


def is_dirty(folder: str) -> bool | None:
    """Of untracked files only code counts, or every run's outputs would make the next one dirty."""
    changed = _git(folder, "status", "--porcelain", "--untracked-files=no")
    if changed == "":
        changed = _git(folder, *_UNTRACKED, ":/*.py", ":/*.yaml", ":/*.yml")
    return None if changed is None else bool(changed)


def files(top: str, patterns: Iterable[str]) -> list[str] | None:
    """Tracked ones, and others that are not ignored. The `patterns` beat git's own."""
    extra = (f"--exclude={pattern}" for pattern in patterns)
    listed = _git(top, *_UNTRACKED, "--cached", *extra, timeout_s=LIST_S)
    return None if listed is None else list(dict.fromkeys(listed.split("\0")[:-1]))


def _git(folder: str, *arguments: str, timeout_s: float = DESCRIBE_S) -> str | None:
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
