"""Making a service's attempt its owner's, and finding out what the owner cannot do on this node."""

import asyncio
import contextlib
import dataclasses
import os

from muster_proto import job_pb2
from muster_proto.node_pb2 import Assignment
from muster_worker import accounts, launching
from muster_worker.deadlines import timed_events
from muster_worker.supervised import Context, Supervised


async def as_owner(
    assignment: Assignment, context: Context, *, allow_root: bool
) -> tuple[Context, list[tuple[str, float]]]:
    """With the files that rehearsals depend on. Raises NotAllowed."""
    spec, owner = assignment.spec, assignment.owner
    account = await asyncio.to_thread(accounts.account_for, owner, allow_root=allow_root)
    umask = spec.umask if spec.HasField("umask") else None
    context = dataclasses.replace(context, account=account, umask=umask)
    problem, files = await _check_access(assignment, context)
    if problem:
        raise accounts.NotAllowed(f"there, {owner} {problem}")
    return context, files


async def _check_access(
    assignment: Assignment, context: Context
) -> tuple[str, list[tuple[str, float]]]:
    """What the owner cannot do here, if anything, and the files that rehearsals depend on."""
    first, launcher = os.fsdecode(assignment.spec.command[0]), assignment.spec.launcher
    program = Supervised.start("access", context)
    try:
        program.order(
            {
                "env": {},
                "script": launcher == job_pb2.LAUNCHER_SCRIPT and first,
                "program": launcher in (job_pb2.LAUNCHER_PROGRAM, job_pb2.LAUNCHER_EXEC) and first,
                "writes": launching.output_file(assignment),
            }
        )
        async with contextlib.aclosing(timed_events(program)) as events:
            async for event in events:
                if event["event"] == "result":
                    return str(event["problem"]), event["files"]
    finally:
        await program.close()
    said = (program.end or {}).get("error") or program.output().strip().rpartition("\n")[2]
    return (
        said if said.startswith("cannot") else f"cannot use {context.python}: {said or 'no answer'}"
    )[:500], []
