"""The command and the variables that start a job's ranks."""

import os
import re
from pathlib import Path

from muster_proto import job_pb2
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment, Rendezvous
from muster_proto.specs import environment_of, hang_timeout_s, placement_env
from muster_worker import sentinel
from muster_worker.programs.messages import LaunchOrder
from muster_worker.programs.slim_torch import WHOLE_TORCH
from muster_worker.sentinel.muster_sentinel import (
    FOLDER,
    GPU_NUMBERS,
    GPU_SHARE,
    NO_AUDIT,
    OWNER,
    STREAMS,
)
from muster_worker.sentinel.muster_sentinel.arming import STOP_NOTICE, STORE
from muster_worker.shim import STOPPING, apptainer
from muster_worker.shim.messages import Container

# Reading the recorder holds the GIL in proportion to its size.
RECORDER_ENTRIES = "256"
# Honest work that is queued on a GPU can outlast a hang timeout shorter than this.
SHORT_TIMEOUT_S = 60.0


def arguments(assignment: Assignment, port: int) -> list[str]:
    """torchrun's arguments, or for --exec the user's whole command."""
    spec = assignment.spec
    script, *script_arguments = map(os.fsdecode, spec.command)
    if spec.launcher == job_pb2.LAUNCHER_EXEC:
        return [script, *script_arguments]
    # Every torchrun knows the spellings with underscores.
    meeting = assignment.launch.rendezvous
    options = [
        f"--nnodes={meeting.nodes or 1}",
        f"--node_rank={meeting.node_rank}",
        f"--nproc_per_node={assignment.launch.ranks}",
        "--rdzv_backend=static",
        f"--rdzv_id={assignment.job_id}",
        f"--master_addr={meeting.address or '127.0.0.1'}",
        f"--master_port={port}",
        "--max_restarts=0",  # Muster counts them, and plans each afresh
        "--monitor_interval=0.02",
        *spec.torchrun_options,
        *{job_pb2.LAUNCHER_MODULE: ["--module"], job_pb2.LAUNCHER_PROGRAM: ["--no_python"]}.get(
            spec.launcher, []
        ),
    ]
    local_rank = ["--local_rank=${local_rank}"] if spec.pass_local_rank else []
    # torchrun's parser would reject a script's --m or --n as an ambiguous option of its own.
    divider = ["--"] if script_arguments else []
    return [*options, *divider, script, *local_rank, *script_arguments]


def shown_command(spec: JobSpec, arguments: list[str]) -> list[str]:
    if spec.launcher != job_pb2.LAUNCHER_EXEC:
        arguments = [spec.python, "-m", "torch.distributed.run", *arguments]
    if container := container_of(spec):
        return [*apptainer.command(container, os.fsdecode(spec.workdir)), *arguments]
    return arguments


def container_of(spec: JobSpec, *scratch: Path) -> Container | None:
    """The heartbeats and whatever else Muster gives the job are in `scratch`."""
    if not spec.image:
        return None
    return Container(
        image=os.fsdecode(spec.image),
        folders=[*map(os.fsdecode, spec.image_folders), *map(str, scratch)],
        gpus=spec.gpus.kind != job_pb2.GpuRequest.KIND_COUNT or spec.gpus.max > 0,
    )


def launcher_env(spec: JobSpec) -> dict[str, str]:
    """What torchrun must know before its order. These options call on CUDA or on a plugin."""
    names = {option.partition("=")[0] for option in spec.torchrun_options}
    wants_more = names & {"--numa_binding", "--logs_specs"}
    return {WHOLE_TORCH: "1"} if wants_more and spec.launcher != job_pb2.LAUNCHER_EXEC else {}


def launch_order(assignment: Assignment, port: int, work: Path) -> LaunchOrder:
    spec, users = assignment.spec, environment_of(assignment.spec)
    may_start_ranks = spec.launcher == job_pb2.LAUNCHER_EXEC or assignment.launch.ranks == 1
    env: dict[str, str | None] = {
        **placement_env(assignment.launch.placement),
        FOLDER: str(work),
        OWNER: None,
        GPU_NUMBERS: None,
        STREAMS: None,
        NO_AUDIT: "1" if spec.skip_audit else None,
        GPU_SHARE: str(spec.gpu_share_bytes) if spec.gpu_share_bytes else None,
        STORE: None,
        STOP_NOTICE: str(work.parent / STOPPING) if may_start_ranks else None,
        "MUSTER_JOB_ID": assignment.job_id,
    }
    sizes = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    size = next((users[name] for name in sizes if users.get(name, "0") != "0"), RECORDER_ENTRIES)
    # A torch that knows the first name warns, in every rank, if it finds the second.
    release = tuple(map(int, re.findall(r"\d+", spec.torch_build)[:2]))
    env.update({sizes[0]: size, sizes[1]: size if release < (2, 8) else None})
    # Start events tell such work from a stuck collective. They cost time, and with
    # CUDA_DEVICE_MAX_CONNECTIONS=1 they keep communication from overlapping with compute.
    untuned = not {"TORCH_NCCL_ENABLE_TIMING", "CUDA_DEVICE_MAX_CONNECTIONS"} & set(users)
    if assignment.launch.placement.gpus and untuned and hang_timeout_s(spec) < SHORT_TIMEOUT_S:
        env["TORCH_NCCL_ENABLE_TIMING"] = "1"
    rank_env = {
        "TORCHELASTIC_RESTART_COUNT": str(assignment.attempt_number - 1),
        "TORCHELASTIC_MAX_RESTARTS": str(spec.max_restarts),
    }
    if spec.launcher == job_pb2.LAUNCHER_EXEC:
        env.update(rank_env | _meeting_env(assignment.launch.rendezvous))
    else:
        # Muster has read them already, and torchrun would apply them a second time.
        env.update(dict.fromkeys(name for name in users if name.startswith("PET_")))
        rank_env.update({name: value for name, value in users.items() if name.startswith("PET_")})
    return LaunchOrder(
        arguments=arguments(assignment, port),
        env=env,
        python_path=str(Path(sentinel.__file__).parent),
        rank_env=rank_env,
        store_variable=STORE,
        streams_variable=STREAMS,
        output=output_file(assignment),
        beacon=False,
        rescue="",
    )


def output_file(assignment: Assignment) -> str:
    """Appending from several hosts loses lines on NFS, so each later node has a file of its own."""
    path, place = os.fsdecode(assignment.spec.output), assignment.launch.rendezvous.node_rank
    path = path.replace("%j", assignment.job_id)
    return f"{path}.node{place}" if path and place else path


def _meeting_env(meeting: Rendezvous) -> dict[str, str]:
    """For a command that starts its own ranks. torchrun reads the PET_ ones by itself."""
    facts = {
        "NNODES": meeting.nodes,
        "NODE_RANK": meeting.node_rank,
        "MASTER_ADDR": meeting.address,
        "MASTER_PORT": meeting.port,
    }
    return {p + name: str(v) for name, v in facts.items() for p in ("", "PET_") if meeting.nodes}
