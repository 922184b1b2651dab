"""From a job's options and its command to the spec that is submitted."""

import math
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from muster.errors import BadInput
from muster.spec import image, interpreter
from muster.spec.options import PASSED_TO_TORCHRUN, JobOptions, parse_range
from muster.spec.provenance import provenance_of
from muster_proto import job_pb2
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.rpc.channels import users_environment
from muster_proto.util import text

# These describe this host, its session or its scheduler, and would mislead on another node.
_OF_THIS_HOST = re.compile(
    r"HOST(NAME)?|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|TERM|COLUMNS|LINES|STY|TMUX(_PANE)?|TMPDIR|_"
    r"|OLDPWD|SHLVL|KRB5CCNAME|DBUS_SESSION_BUS_ADDRESS|XDG_(RUNTIME_DIR|SESSION_\w+|SEAT|VTNR)"
    r"|(NVIDIA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|NCCL_HOSTID"
    r"|(LOCAL_|GROUP_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|NOTIFY_SOCKET|INVOCATION_ID"
    r"|(SSH|SLURM|SLURMD|PBS|LSB|SGE|TORCHELASTIC)_\w+|PE_HOSTFILE"
    r"|MUSTER_(TOKEN|RANK\w*|ATTEMPT|STOPPING|STORE|SNAPSHOT|SHELL_\w+)"
)


def portable_environment() -> dict[str, str]:
    return {n: v for n, v in users_environment().items() if not _OF_THIS_HOST.fullmatch(n)}


def build_spec(
    options: JobOptions,
    command: Sequence[str],
    *,
    needs_torch: bool = True,
    folder: str = "",
    inherited: Mapping[str, str] | None = None,
    note: Callable[[str], None] = lambda _: None,
    in_snapshot: bool = False,
) -> JobSpec:
    """Raises BadInput for whatever can be known to be wrong before anything starts.

    A script that is `in_snapshot` need no longer exist, and neither need its folder.
    """
    try:
        workdir = os.path.abspath(folder)
    except OSError as error:
        raise BadInput("the current folder no longer exists") from error
    if not (in_snapshot or os.path.isdir(workdir)):
        raise BadInput(f"there is no folder {folder}")
    env = dict(users_environment() if inherited is None else inherited) | options.env
    if any("\0" in word for word in (*command, *env, *env.values())):
        raise BadInput("an argument or a variable holds a NUL character")
    launcher = _launcher(options)
    # What this machine lacks may be in the image.
    if (
        command
        and not in_snapshot
        and not (options.image and _may_be_in_image(command[0], launcher))
    ):
        command = [_check_script(command[0], launcher, folder), *command[1:]]
    spec = JobSpec(
        name=text.printable(options.name or _default_name(command, launcher)),
        command=map(os.fsencode, command),
        workdir=os.fsencode(workdir),
        launcher=launcher,
        pass_local_rank=options.pass_local_rank,
        torchrun_options=_torchrun_options(options),
        preferred_port=_preferred_port(options),
        gpus=_gpu_request(options),
        ranks_per_node=_ranks(options),
        rank_per_cpu=options.nproc_per_node in ("cpu", "auto"),
        share_gpus=options.share_gpus,
        wait_for_gpus=options.wait,
        priority=options.priority,
        skip_preflight=options.no_preflight,
        skip_audit=options.no_audit,
        profile=options.profile,
        stop_on=options.stop_on,
        metrics=options.metric,
        max_restarts=options.max_restarts,
        hang_timeout_s=options.hang_timeout,
        busy_timeout_s=options.busy_timeout,
        time_limit_s=None if options.time == math.inf else options.time,
        time_is_off=options.time == math.inf,
        shutdown_timeout_s=options.shutdown_timeout,
        only_warn=options.on_hang == "warn",
    )
    if options.image:
        image.put_in_image(spec, options, env)
    elif needs_torch:
        chosen = interpreter.choose(options.python, env, note)
        spec.python, spec.torch_build = chosen.path, chosen.torch_build
        if launcher in (job_pb2.LAUNCHER_EXEC, job_pb2.LAUNCHER_PROGRAM):
            # `python` in a wrapper must find the interpreter that preflight tested.
            env["PATH"] = _path_with(chosen.path, env)
            if command and "/" not in command[0] and not shutil.which(command[0], path=env["PATH"]):
                raise BadInput(f"there is no program {command[0]}")
    spec.environment.extend(os.fsencode(f"{name}={value}") for name, value in env.items())
    if command and spec.torch_build:
        spec.provenance.CopyFrom(provenance_of(spec))
    return spec


def _path_with(python: str, env: Mapping[str, str]) -> str:
    path, folder = env.get("PATH", os.defpath), os.path.dirname(python)
    return path if folder in path.split(os.pathsep) else os.pathsep.join([folder, path])


def _launcher(options: JobOptions) -> job_pb2.Launcher.ValueType:
    if options.exec:
        return job_pb2.LAUNCHER_EXEC
    if options.no_python and not options.run_path:
        return job_pb2.LAUNCHER_PROGRAM
    return job_pb2.LAUNCHER_MODULE if options.module else job_pb2.LAUNCHER_SCRIPT


def _may_be_in_image(script: str, launcher: job_pb2.Launcher.ValueType) -> bool:
    whole_path = os.path.isabs(script) and launcher != job_pb2.LAUNCHER_MODULE
    return whole_path and not os.path.exists(script)


def _check_script(script: str, launcher: job_pb2.Launcher.ValueType, folder: str) -> str:
    path = os.path.join(folder, script)
    if launcher == job_pb2.LAUNCHER_MODULE:
        if not re.fullmatch(r"[\w.-]+", script) or script.endswith(".py"):
            raise BadInput(f"-m takes a module's name, such as package.train, not {script}")
    elif launcher == job_pb2.LAUNCHER_SCRIPT:
        if not os.path.exists(path):
            hint = "; to run a command, put --exec before it" if shutil.which(script) else ""
            raise BadInput(f"there is no script {path}{hint}")
        if os.path.isdir(path) and not os.path.exists(os.path.join(path, "__main__.py")):
            raise BadInput(f"{path} is a folder, not a script")
        if script.endswith((".yaml", ".yml")):
            raise BadInput(f"{script} is no script; `muster submit` takes a job's spec")
        if script.endswith((".sh", ".bash")):
            raise BadInput(
                f"{script} is no Python script; put --no-python before it to run it as each rank, "
                "or --exec if it starts the ranks itself"
            )
        if not os.access(path, os.R_OK):
            raise BadInput(f"you may not read {path}")
        return f"./{script}" if script.startswith("-") else script
    elif "/" in script or (os.path.isfile(path) and not shutil.which(script)):
        if not os.path.isfile(path):
            raise BadInput(f"there is no program {path}")
        if not os.access(path, os.X_OK):
            raise BadInput(f"{path} is not executable; run chmod +x on it, or name its interpreter")
        return script if "/" in script else f"./{script}"
    return script


def _default_name(command: Sequence[str], launcher: job_pb2.Launcher.ValueType) -> str:
    if not command:
        return "doctor"
    if launcher == job_pb2.LAUNCHER_MODULE:
        return command[0]
    return Path(next((word for word in command if word.endswith(".py")), command[0])).stem


def _torchrun_options(options: JobOptions) -> list[str]:
    given = {name: getattr(options, name) for name in PASSED_TO_TORCHRUN}
    return [
        f"--{name}" if value is True else text.printable(f"--{name}={value}")
        for name, value in given.items()
        if value
    ]


def _preferred_port(options: JobOptions) -> int:
    port = re.search(r":(\d{1,5})$", options.rdzv_endpoint or "")
    return options.master_port or (int(port[1]) % 65536 if port else 0)


def _gpu_request(options: JobOptions) -> GpuRequest:
    ranks = options.nproc_per_node
    if options.gpus == "all" or (options.gpus is None and ranks == "gpu"):
        return GpuRequest(kind=GpuRequest.KIND_ALL)
    if options.gpus is not None:
        low, high = parse_range(options.gpus)
        return GpuRequest(min=low, max=high)
    if ranks == "cpu":
        return GpuRequest()
    count = int(ranks) if ranks and ranks.isdigit() else 0
    return GpuRequest(kind=GpuRequest.KIND_DEFAULT, min=count or 1, max=count)


def _ranks(options: JobOptions) -> int:
    ranks = options.nproc_per_node
    if ranks is None:
        return 1 if options.gpus is None else 0
    return int(ranks) if ranks.isdigit() else 0
