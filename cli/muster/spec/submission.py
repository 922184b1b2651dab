"""From a spec file, or a script and options, to what a cluster is sent."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from muster.errors import BadInput
from muster.spec.flags import given_in, options_from
from muster.spec.job_spec import build_spec, portable_environment
from muster.spec.notify import add_recipients
from muster.spec.options import JobFile, QueueOptions, parse_range
from muster_proto.job_pb2 import JobSpec
from muster_proto.util import text
from muster_proto.util.files import FileError
from muster_proto.util.yaml_file import YamlFile

# Which nodes a queued job gets is not known, and none of them needs a secret.
_NOT_FOR_A_QUEUE = re.compile(
    r"CUDA_VISIBLE_DEVICES|(NCCL|GLOO)_SOCKET_IFNAME|NCCL_IB_HCA|PET_\w+|MUSTER_SECRET"
)


def is_spec_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def spec_for_queue(
    command: Sequence[str], given: dict[str, Any], note: Callable[[str], None] = lambda _: None
) -> JobSpec:
    """`command` is a spec file alone, or a script and its arguments. `given` beats the file."""
    if command and is_spec_file(command[0]):
        if command[1:]:
            raise BadInput(
                f"put options before {command[0]}, and the script's arguments in its `args`"
            )
        options, command = _read(Path(command[0]), given)
    elif command:
        options = options_from(QueueOptions, given)
    else:
        raise BadInput("name a spec or a script, as in `muster submit --gpus 2 train.py`")
    inherited = {
        n: v for n, v in portable_environment().items() if not _NOT_FOR_A_QUEUE.fullmatch(n)
    }
    folder = os.path.expanduser(options.workdir or "")
    if folder:
        inherited["PWD"] = os.path.abspath(folder)
    spec = build_spec(options, command, folder=folder, inherited=inherited, note=note)
    add_recipients(spec, options.notify)
    spec.min_nodes, spec.max_nodes = parse_range(options.nnodes)
    spec.after.extend(map(text.printable, options.after))
    spec.node_names.extend(map(text.printable, options.node))
    spec.gpu_model = text.printable(options.gpu_model or "")
    spec.gpu_memory_bytes = options.gpu_memory or 0
    spec.output = os.fsencode(os.path.expanduser(options.output or ""))
    # Read, not set and restored, since the Python client's caller may have threads.
    if umask := re.search(
        r"(?m)^Umask:\s*([0-7]+)", Path("/proc/self/status").read_text(errors="replace")
    ):
        spec.umask = int(umask[1], 8)
    if options.gpus == "0" and (options.gpu_model or options.gpu_memory):
        raise BadInput("--gpus 0 asks for no GPU, so it cannot choose one by model or memory")
    return spec


def _read(path: Path, given: dict[str, Any]) -> tuple[QueueOptions, list[str]]:
    try:
        file = YamlFile(path).read_as(JobFile)
    except FileError as error:
        raise BadInput(str(error)) from error
    flags = options_from(QueueOptions, given)
    changes = {name: getattr(flags, name) for name in given_in(given)}
    merged = file.model_copy(update=changes | {"env": file.env | flags.env})
    try:
        merged.check_together()
    except ValueError as error:
        raise BadInput(str(error)) from error
    return merged, [os.path.expanduser(file.script), *file.args]
