"""A job's snapshot on this node: fetching it, having its owner unpack it, and clearing it away."""

import asyncio
import contextlib
import dataclasses
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, cast

from muster_proto import job_pb2, snapshots, specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment
from muster_proto.service_pb2 import SnapshotPart
from muster_proto.snapshot_pb2 import Manifest
from muster_worker import accounts
from muster_worker.preflight.deadlines import timed_events
from muster_worker.programs.messages import PackedFile, UnpackOrder, UnpackResult
from muster_worker.programs.unpack import PARTIAL, UNPACKED_AT
from muster_worker.sentinel.muster_sentinel.frozen import SNAPSHOT
from muster_worker.shim_client import Supervised
from muster_worker.shim_process import Context

Fetch = Callable[[Assignment], AsyncIterator[SnapshotPart]]

# In the attempt's folder: the blocks, and the list of what was unpacked where.
PACK, UNPACKED = "pack", "unpacked"


@dataclasses.dataclass(frozen=True)
class Unpacked:
    copy: bytes
    workdir: bytes
    command: list[bytes]
    environment: list[bytes]

    def applied_to(self, assignment: Assignment) -> Assignment:
        here = Assignment()
        here.CopyFrom(assignment)
        here.spec.workdir, here.spec.command[:] = self.workdir, self.command
        here.spec.environment[:] = self.environment
        here.spec.image_folders.append(self.copy)
        return here


async def unpack(assignment: Assignment, context: Context, copies: Path, fetch: Fetch) -> Unpacked:
    """Raises NotAllowed."""
    spec, pack = assignment.spec, context.scratch / PACK
    # The same for each attempt, since one that runs in the copy leaves its checkpoints there.
    copy = copies / f"{assignment.job_id}-{assignment.attempt_id[:8]}"
    copies.mkdir(exist_ok=True)
    copies.chmod(0o711)
    copy.mkdir(0o700, exist_ok=True)
    pack.touch(0o600)
    for path in (copy, pack) if context.account else ():
        assert context.account
        os.chown(path, context.account["uid"], context.account["gid"])
    manifest, files = await _download(fetch(assignment), pack)
    listed = {"copy": str(copy), "paths": [file["path"] for file in files]}
    (context.scratch / UNPACKED).touch(0o600)
    (context.scratch / UNPACKED).write_text(json.dumps(listed))
    is_program = spec.launcher in (job_pb2.LAUNCHER_EXEC, job_pb2.LAUNCHER_PROGRAM)
    order = UnpackOrder(
        env={},
        pack=str(pack),
        copy=str(copy),
        files=files,
        workdir=os.fsdecode(spec.workdir),
        command=list(map(os.fsdecode, spec.command)) if is_program else [],
    )
    # Only outside a container can it see whether the node has the job's folder.
    outside: dict[str, Any] = (
        {"python": sys.executable, "container": None, "env": {}} if context.container else {}
    )
    result = await _run(order, dataclasses.replace(context, workdir="/", **outside))
    pack.unlink()
    if result["problem"]:
        raise accounts.NotAllowed(f"there, {assignment.owner} {result['problem']}")
    if not result["has_folder"]:
        return _moved(spec, manifest, os.fsencode(copy))
    command = list(map(os.fsencode, result["command"])) or list(spec.command)
    variable = os.fsencode(f"{SNAPSHOT}={spec.code.taken_at}:{copy}")
    return Unpacked(os.fsencode(copy), spec.workdir, command, [*spec.environment, variable])


def clear(attempt_folder: Path) -> None:
    """Remove what was unpacked, and keep whatever the job wrote. It follows no link."""
    try:
        listed = json.loads((attempt_folder / UNPACKED).read_text())
    except (OSError, ValueError):
        return
    copy, paths = listed["copy"], set(listed["paths"])
    with contextlib.suppress(OSError):
        os.unlink(copy + PARTIAL)
    with contextlib.suppress(OSError):
        for folder, folders, files, fd in os.fwalk(copy, topdown=False):
            for name in (*files, *folders):
                with contextlib.suppress(OSError):
                    unpacked = f"{folder[len(copy) :]}/{name}" in paths and (
                        os.lstat(name, dir_fd=fd).st_mtime == UNPACKED_AT
                    )
                    cached = folder.endswith("/__pycache__")
                    (os.unlink if unpacked or cached else os.rmdir)(name, dir_fd=fd)
        os.rmdir(copy)


async def _download(
    parts: AsyncIterator[SnapshotPart], pack: Path
) -> tuple[Manifest, list[PackedFile]]:
    manifest, places = Manifest(), {}
    with open(pack, "wb") as out:

        def append(part: SnapshotPart) -> None:
            for block in part.blocks:
                places[snapshots.digest(block)] = out.tell(), len(block)
                out.write(block)

        async for part in parts:
            manifest.MergeFrom(part.manifest)
            await asyncio.to_thread(append, part)
    if not places.keys() >= set(snapshots.blocks_of(manifest)):
        raise OSError("the coordinator's copy of the snapshot is damaged")
    return manifest, [
        PackedFile(
            path=os.fsdecode(file.path),
            link=os.fsdecode(file.link),
            executable=file.executable,
            blocks=[places[block] for block in file.blocks],
        )
        for file in manifest.files
    ]


async def _run(order: UnpackOrder, context: Context) -> UnpackResult:
    program = Supervised.start("unpack", context)
    try:
        program.order(order)
        async with contextlib.aclosing(timed_events(program)) as events:
            async for event in events:
                if event["event"] == "result":
                    return cast(UnpackResult, event)
    finally:
        await program.close()
    problem = f"cannot use {context.python}: {program.last_words()[:500] or 'no answer'}"
    return UnpackResult(event="result", problem=problem, has_folder=False, command=[])


def _moved(spec: JobSpec, manifest: Manifest, copy: bytes) -> Unpacked:
    """For a node that lacks the folder: every path into the project leads into the copy."""
    roots = b"|".join(map(re.escape, (*manifest.roots, spec.workdir)))
    inside = re.compile(rb"(?:^|(?<=[=:]))(?=(?:%s)(?:[/:]|$))" % roots)
    env = specs.environment_of(spec)
    # An editable install points at the folder that is missing.
    sources = [os.fsdecode(root) + below for root in manifest.roots for below in ("", "/src")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), *sources]))
    entries = (os.fsencode(f"{name}={value}") for name, value in env.items())
    return Unpacked(
        copy=copy,
        workdir=copy + spec.workdir,
        command=[inside.sub(lambda _: copy, word) for word in spec.command],
        environment=[
            inside.sub(lambda _: copy, entry)
            if entry.startswith((b"PYTHONPATH=", b"PWD="))
            else entry
            for entry in entries
        ],
    )
