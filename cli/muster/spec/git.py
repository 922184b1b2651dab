"""What git knows of a folder. Each answer is None outside a repository, or without git."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator, Sequence

# A run must not wait long for what only describes it.
DESCRIBE_S = 5.0
LIST_S = 60.0

_UNTRACKED = "ls-files", "-z", "--others", "--exclude-standard"
_STATUS = "status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"


def top_folder(folder: str) -> str | None:
    top = _git(folder, "rev-parse", "--show-toplevel")
    return top and top.removesuffix("\n")


def is_ignored(folder: str) -> bool:
    return _git(folder, "check-ignore", "--quiet", ".") is not None


def checkout(folder: str) -> tuple[str, bool | None] | None:
    """The commit, and whether the code differs from it. Nothing short of asking git can tell.

    Of untracked files only code counts, or every run's outputs would make the next one dirty.
    """
    status, untracked = _ask(folder, _STATUS, (*_UNTRACKED, ":/*.py", ":/*.yaml", ":/*.yml"))
    if status is None:  # perhaps only for lack of time
        commit = _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")
        return (commit.strip(), None) if commit else None
    if not (head := re.search(r"(?m)^# branch\.oid ([0-9a-f]+)$", status)):
        return None
    if re.search(r"(?m)^[^#]", status):
        return head[1], True
    return head[1], None if untracked is None else bool(untracked)


def files(top: str, patterns: Iterable[str]) -> list[str] | None:
    """Tracked ones, and others that are not ignored. The `patterns` beat git's own."""
    extra = (f"--exclude={pattern}" for pattern in patterns)
    listed = _git(top, *_UNTRACKED, "--cached", *extra, timeout_s=LIST_S)
    return None if listed is None else list(dict.fromkeys(listed.split("\0")[:-1]))


def _git(folder: str, *arguments: str, timeout_s: float = DESCRIBE_S) -> str | None:
    return _ask(folder, arguments, timeout_s=timeout_s)[0]


def _ask(folder: str, *questions: Sequence[str], timeout_s: float = DESCRIBE_S) -> list[str | None]:
    """All at once, since most of the time goes to starting git."""
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(_started(folder, question)) for question in questions]
        deadline = time.monotonic() + timeout_s
        return [_answer(process, deadline) if process else None for process in started]


@contextlib.contextmanager
def _started(folder: str, arguments: Sequence[str]) -> Iterator[subprocess.Popen[bytes] | None]:
    try:
        process = subprocess.Popen(
            ["git", "--no-optional-locks", "-C", folder, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        yield None
        return
    with process:
        try:
            yield process
        finally:
            process.kill()


def _answer(process: subprocess.Popen[bytes], deadline: float) -> str | None:
    try:
        output, _ = process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
    except subprocess.TimeoutExpired:
        return None
    return None if process.returncode else os.fsdecode(output)
