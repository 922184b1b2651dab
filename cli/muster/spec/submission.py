"""From a spec file, or a script and options, to what a cluster is sent."""

import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muster.errors import BadInput
from muster.spec import provenance, recipes
from muster.spec.flags import given_in, options_from
from muster.spec.job_spec import build_spec, portable_environment
from muster.spec.notify import add_recipients
from muster.spec.options import JobFile, QueueOptions, parse_range
from muster_proto import snapshots, sweeps
from muster_proto.job_pb2 import GpuRequest, Grid, JobSpec
from muster_proto.util import text
from muster_proto.util.files import FileError
from muster_proto.util.yaml_file import YamlFile
from muster_worker.shim.apptainer import OVERRIDE

if TYPE_CHECKING:
    from muster.spec.snapshot import Snapshot

# Which nodes a queued job gets is not known, and none of them needs a secret.
_NOT_FOR_A_QUEUE = re.compile(
    r"CUDA_VISIBLE_DEVICES|(NCCL|GLOO)_SOCKET_IFNAME|NCCL_IB_HCA|PET_\w+|MUSTER_SECRET"
)


@dataclass
class Submission:
    spec: JobSpec
    # It is stored first. None also if the spec names one that is stored already.
    snapshot: "Snapshot | None" = None
    # For a sweep, with the variables in which its placeholders count.
    grid: Grid | None = None
    variables: list[str] = field(default_factory=list)


def is_spec_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def submission_of(
    command: Sequence[str], given: dict[str, Any], note: Callable[[str], None] = lambda _: None
) -> Submission:
    return build_submission(*_options_and_command(command, given), note)


def spec_for_queue(
    command: Sequence[str], given: dict[str, Any], note: Callable[[str], None] = lambda _: None
) -> JobSpec:
    """The spec alone, for what has no snapshot and is never run again."""
    return _spec(*_options_and_command(command, given), note, in_snapshot=False)


def _options_and_command(
    command: Sequence[str], given: dict[str, Any]
) -> tuple[QueueOptions, Sequence[str]]:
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
    return options, command


def build_submission(
    options: QueueOptions,
    command: Sequence[str],
    note: Callable[[str], None],
    frozen: JobSpec | None = None,
) -> Submission:
    """`frozen` is a past job whose snapshot this one runs from."""
    if options.max_running and not options.sweep:
        raise BadInput("--max-running limits a sweep's jobs, so it needs --sweep")
    command = [os.fsdecode(frozen.command[0]), *command[1:]] if frozen else command
    spec = _spec(options, command, note, in_snapshot=bool(frozen))
    submission = Submission(spec)
    if options.sweep:
        submission.grid = Grid(max_running=options.max_running or 0)
        for name, values in options.sweep.items():
            submission.grid.parameters.add(name=name, values=map(text.printable, values))
        # An image's runtime gets each of them a second time.
        submission.variables = [start + name for name in options.env for start in ("", OVERRIDE)]
        template = sweeps.Template(spec, submission.variables)
        if fault := sweeps.fault_of(template, submission.grid.parameters):
            raise BadInput(fault)
    if frozen:
        spec.code.CopyFrom(frozen.code)
        provenance.take_commit(spec.provenance, frozen.provenance)
    elif options.snapshot or options.sweep:
        from muster.spec.snapshot import take

        spec.code.taken_at, submission.snapshot = time.time(), take(spec)
        spec.code.snapshot = snapshots.id_of(submission.snapshot.manifest)
    else:
        spec.code.CopyFrom(provenance.code_of(spec))
    spec.recipe = recipes.write(options, command)
    return submission


def _spec(
    options: QueueOptions, command: Sequence[str], note: Callable[[str], None], *, in_snapshot: bool
) -> JobSpec:
    inherited = {
        n: v for n, v in portable_environment().items() if not _NOT_FOR_A_QUEUE.fullmatch(n)
    }
    folder = os.path.expanduser(options.workdir or "")
    if folder:
        inherited["PWD"] = os.path.abspath(folder)
    spec = build_spec(
        options, command, folder=folder, inherited=inherited, note=note, in_snapshot=in_snapshot
    )
    add_recipients(spec, options.notify)
    spec.min_nodes, spec.max_nodes = parse_range(options.nnodes)
    spec.after.extend(map(text.printable, options.after))
    spec.node_names.extend(map(text.printable, options.node))
    spec.gpu_model = text.printable(options.gpu_model or "")
    spec.gpu_memory_bytes = options.gpu_memory or 0
    spec.cpus, spec.memory_bytes = options.cpus or 0, options.memory or 0
    spec.preemptible, spec.gpu_share_bytes = options.preemptible, options.gpu_share or 0
    if options.gpu_share:
        spec.gpus.CopyFrom(GpuRequest(min=1, max=1))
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
    return overridden(file, given), [os.path.expanduser(file.script), *file.args]


def overridden(options: QueueOptions, given: dict[str, Any]) -> QueueOptions:
    """What is `given` replaces an option, but adds to the variables and the sweep's parameters."""
    flags = options_from(QueueOptions, given)
    changes = {name: getattr(flags, name) for name in given_in(given)}
    added = {"env": options.env | flags.env, "sweep": options.sweep | flags.sweep}
    merged = options.model_copy(update=changes | added)
    try:
        merged.check_together()
    except ValueError as error:
        raise BadInput(str(error)) from error
    return merged
