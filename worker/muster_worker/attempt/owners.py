"""Making a service's attempt its owner's, and finding out what the owner cannot do on this node."""

import asyncio
import contextlib
import dataclasses
import os
from typing import NamedTuple, cast

from muster_proto import job_pb2
from muster_proto.node_pb2 import Assignment
from muster_worker import accounts
from muster_worker.attempt import launching
from muster_worker.preflight.deadlines import timed_events
from muster_worker.programs.messages import AccessOrder, AccessResult
from muster_worker.shim import CANNOT_ENTER
from muster_worker.shim_client import Supervised
from muster_worker.shim_process import Context


class Software(NamedTuple):
    """What rehearsals depend on, as the job's owner finds it on this node."""

    nccl_conf: dict[str, str]
    # Changes when torch is installed anew.
    torch: str = ""
    # Not for rehearsals: the digest of the script that the spec names.
    script: str = ""


async def as_owner(assignment: Assignment, context: Context, *, allow_root: bool) -> Context:
    """Raises NotAllowed."""
    spec, owner = assignment.spec, assignment.owner
    account = await asyncio.to_thread(accounts.account_for, owner, allow_root=allow_root)
    umask = spec.umask if spec.HasField("umask") else None
    return dataclasses.replace(context, account=account, umask=umask)


async def look_around(
    assignment: Assignment, context: Context, standing_by: Supervised | None
) -> Software:
    """Raises NotAllowed. A program that is `standing_by` saves starting one to ask."""
    problem, software = await _check_access(assignment, context, standing_by)
    if problem:
        raise accounts.NotAllowed(f"there, {assignment.owner} {problem}")
    return software


async def _check_access(
    assignment: Assignment, context: Context, standing_by: Supervised | None
) -> tuple[str, Software]:
    """What the owner cannot do here, if anything."""
    first, launcher = os.fsdecode(assignment.spec.command[0]), assignment.spec.launcher
    code = assignment.spec.code
    # The snapshot has the script, whatever has become of it in the job's folder.
    first = "" if code.snapshot and launcher == job_pb2.LAUNCHER_SCRIPT else first
    program = standing_by or Supervised.start("access", context)
    try:
        program.order(
            AccessOrder(
                env={},
                is_question=True,
                script=first if launcher == job_pb2.LAUNCHER_SCRIPT else "",
                program=first
                if launcher in (job_pb2.LAUNCHER_PROGRAM, job_pb2.LAUNCHER_EXEC)
                else "",
                writes=launching.output_file(assignment),
                torch_build=assignment.spec.torch_build,
                watched=os.fsdecode(code.script),
            )
        )
        async with contextlib.aclosing(timed_events(program)) as events:
            async for event in events:
                if event["event"] == "result":
                    result = cast(AccessResult, event)
                    found = Software(result["nccl_conf"], result["torch"], result["digest"])
                    return str(result["problem"]), found
    finally:
        if not standing_by:
            await program.close()
    await program.close()
    said, end = program.last_words(), program.end
    if not (end and end.get("code", CANNOT_ENTER) == CANNOT_ENTER and "lost" not in end):
        said = f"cannot use {context.python}: {said or 'no answer'}"
    return said[:500], Software({})
