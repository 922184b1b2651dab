"""Unpacks a job's snapshot, as the job's owner."""

from __future__ import annotations

import contextlib
import os
from typing import cast

from .channel import Channel, take_order
from .messages import UnpackOrder, UnpackResult

# Every unpacked file's time, which tells it from one that the job has written.
UNPACKED_AT = 946_684_800
# In the copy. Half a file under its own name would pass for an output in the next attempt.
PARTIAL = "/.partial"

_SHELLS = ("sh", "bash", "dash", "zsh")
_MAX_ARGUMENT = 100_000


def unpack(order: UnpackOrder) -> None:
    """A file that is there already is an earlier attempt's output, and stays."""
    copy = os.path.realpath(order["copy"])
    paths = [file["path"] for file in order["files"]]
    # All folders come before any link, so that no link can stand in for a folder.
    for folder in sorted({order["workdir"], *map(os.path.dirname, paths)}):
        inside = copy + folder.rstrip("/")
        if not folder.startswith("/") or os.path.realpath(inside) != inside:
            raise OSError(f"{folder} leads out of {copy}")
        os.makedirs(inside, exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(partial := copy + PARTIAL)
    with open(order["pack"], "rb") as pack:
        for file in order["files"]:
            path, mode = copy + file["path"], 0o777 if file["executable"] else 0o666
            if os.path.lexists(path):
                continue
            if file["link"]:
                os.symlink(file["link"], partial)
            else:
                with open(
                    os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
                ) as out:
                    for offset, size in file["blocks"]:
                        out.write(os.pread(pack.fileno(), size, offset))
            os.utime(partial, (UNPACKED_AT, UNPACKED_AT), follow_symlinks=False)
            os.rename(partial, path)


def frozen_command(command: list[str], workdir: str, copy: str) -> list[str]:
    """A shell script that has changed is given as text, so that its $0 stays what it was."""
    named = os.path.basename(command[0]) in _SHELLS
    script, *arguments = command[named:] or [""]
    folder, name = os.path.split(os.path.join(workdir, script))
    live = os.path.join(os.path.realpath(folder), name)
    kept = _read(copy + live)
    if kept is None or kept == _read(live) or not (named or "/" in script):
        return command
    first = os.fsdecode(kept.partition(b"\n")[0])
    runner = command[:1] if named else first[2:].split() if first.startswith("#!") else []
    if any(os.path.basename(word) in _SHELLS for word in runner) and len(kept) < _MAX_ARGUMENT:
        return [*runner, "-c", os.fsdecode(kept), script, *arguments]
    return [*runner, script if "python" in " ".join(runner) else copy + live, *arguments]


def _read(path: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read()
    return None


def main(channel: Channel) -> int:
    order = cast(UnpackOrder, take_order(channel))
    problem, command, has_folder = "", order["command"], os.path.isdir(order["workdir"])
    try:
        unpack(order)
        if command and has_folder:
            command = frozen_command(command, order["workdir"], order["copy"])
    except OSError as error:
        problem = f"cannot unpack the snapshot: {error}"
    channel.send(
        UnpackResult(event="result", problem=problem, has_folder=has_folder, command=command)
    )
    return 0
