"""From a shell's options to what a cluster is asked for."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from muster.errors import BadInput
from muster.spec.flags import given_in, options_from
from muster.spec.options import JobFile, QueueOptions, flag
from muster.spec.submission import is_spec_file, spec_for_queue
from muster_proto.shell_pb2 import ShellRequest
from muster_proto.specs import HANG_UP_GRACE_S
from muster_proto.util import text
from muster_proto.util.files import FileError
from muster_proto.util.yaml_file import YamlFile

DEFAULT_TIME = "2h"
# Those of a queued job's options that say where it runs, and with what.
OPTIONS = (
    "gpus", "gpu_model", "gpu_memory", "node", "time", "priority", "name", "env", "workdir",
    "image", "python", "no_preflight", "cpus", "memory",
)  # fmt: skip


def shell_request(
    job: str,
    command: Sequence[str],
    given: dict[str, Any],
    note: Callable[[str], None] = lambda _: None,
) -> ShellRequest:
    """`job` is empty, a running job's id, or a spec file whose GPUs and environment are wanted."""
    given = given_in(given)
    if unknown := given.keys() - set(OPTIONS):
        raise BadInput(f"a shell has no option {flag(min(unknown))}")
    if any("\0" in word for word in command):
        raise BadInput("an argument or a variable holds a NUL character")
    if job and not is_spec_file(job):
        return _beside(job, given)
    options = {"name": "shell", "time": DEFAULT_TIME} | (_over(Path(job), given) if job else given)
    # Whether the command exists is for the node to say: a login host may have no nvidia-smi.
    spec = spec_for_queue(["/bin/sh"], options | {"exec": True}, note)
    spec.command[:] = map(os.fsencode, command or ["/bin/sh"])
    spec.shutdown_timeout_s = HANG_UP_GRACE_S
    spec.time_is_default = "time" not in given
    return ShellRequest(spec=spec)


def _beside(job: str, given: dict[str, Any]) -> ShellRequest:
    if re.fullmatch(r"r\d+", job):
        raise BadInput(f"{job} is a `muster run`, and a shell opens only beside a cluster's job")
    if not re.fullmatch(r"[0-9]+|last", job):
        raise BadInput(f"{job} is no job; put -- before a command, as in `muster shell -- {job}`")
    if other := given.keys() - {"node"}:
        raise BadInput(
            f"a shell beside job {job} has that job's GPUs and environment, so it takes no "
            f"{flag(min(other))}"
        )
    nodes = options_from(QueueOptions, given).node
    if nodes[1:]:
        raise BadInput("--node: a shell is on one node")
    return ShellRequest(job_id=job, node=text.printable("".join(nodes)))


def _over(path: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The job's name and its time limit do not suit a shell."""
    try:
        file = YamlFile(path).read_as(JobFile)
    except FileError as error:
        raise BadInput(str(error)) from error
    taken = {n: getattr(file, n) for n in file.model_fields_set & set(OPTIONS) - {"name", "time"}}
    if file.gpu_memory:
        taken["gpu_memory"] = f"{file.gpu_memory / 2**20:f}M"
    if file.gpus is None and (file.nproc_per_node or "").isdigit():
        taken["gpus"] = file.nproc_per_node
    return taken | given | {"env": file.env | options_from(QueueOptions, given).env}
