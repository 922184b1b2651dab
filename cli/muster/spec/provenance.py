"""Where a job's code came from, and which libraries it gets."""

import json
import os
import re

from muster.spec import git
from muster_proto import job_pb2
from muster_proto.job_pb2 import JobSpec
from muster_proto.snapshot_pb2 import Code, Provenance
from muster_worker.programs.access import script_digest


def script_of(spec: JobSpec) -> str:
    """The whole path of the file that the command runs, or nothing if it names none."""
    workdir, words = os.fsdecode(spec.workdir), list(map(os.fsdecode, spec.command))
    if spec.launcher == job_pb2.LAUNCHER_MODULE:
        module = words[0].replace(".", "/")
        names = [top + module + end for top in ("", "src/") for end in (".py", "/__main__.py")]
    elif spec.launcher == job_pb2.LAUNCHER_SCRIPT:
        names = [words[0], f"{words[0]}/__main__.py"]
    else:
        # A program with a whole path is more likely an interpreter than the user's own.
        names = [word for word in words if word.endswith((".py", ".sh", ".bash"))]
        names += [words[0]] * ("/" in words[0] and not os.path.isabs(words[0]))
    return next(filter(os.path.isfile, (os.path.join(workdir, name) for name in names)), "")


def provenance_of(spec: JobSpec) -> Provenance:
    """What the spec does not say already."""
    folder = os.path.dirname(os.path.realpath(script)) if (script := script_of(spec)) else ""
    torch, _, _, packages, cuda, *_ = json.loads(spec.torch_build)
    nccl = re.search(r"nvidia_nccl\w*-([\d.]+)\.dist-info", str(packages))
    found = Provenance(
        torch=torch, cuda=cuda or "none", nccl=(nccl and nccl[1]) if cuda else "none"
    )
    for place in dict.fromkeys(filter(None, (folder, os.fsdecode(spec.workdir)))):
        if checkout := git.checkout(place):
            found.MergeFrom(Provenance(git_commit=checkout[0], git_dirty=checkout[1]))
            break
    return found


def take_commit(new: Provenance, old: Provenance) -> None:
    """For a job that runs an old snapshot, whatever has been checked out since."""
    for name in ("git_commit", "git_dirty"):
        new.ClearField(name)
        if old.HasField(name):
            setattr(new, name, getattr(old, name))


def code_of(spec: JobSpec) -> Code:
    """For a job with no snapshot, so that its node can tell whether the script was edited."""
    digest = script_digest(script := script_of(spec))
    return Code(script=os.fsencode(script), script_digest=digest) if digest else Code()
