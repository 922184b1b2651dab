"""The steps by which a `muster run` in a Slurm allocation gets all of each of its nodes."""

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from muster.runtime.batch import hosts

# With these, one step of a task on each node gets only some of the job's GPUs. A step for each
# node, which names that node's count, gets them all.
_NOT_PER_NODE = ("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU")
# sbatch sets these for tasks of the user's making.
_PER_TASK = (
    "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_SOCKET",
    "SLURM_NTASKS_PER_CORE", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST", "SLURM_CPU_BIND_TYPE", "SLURM_DISTRIBUTION", "SLURM_EXACT",
    "SLURM_CPUS_PER_GPU", "SLURM_HINT",
)  # fmt: skip
# srun must not see these, but scripts size their loaders by them.
FOR_THE_RANKS = ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU")


def gpu_counts() -> dict[str, int]:
    """By node. Empty if a step gets them all without saying so."""
    per_task = "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        if per_task or any(name in os.environ for name in _NOT_PER_NODE):
            command = ["scontrol", "show", "job", "--details", os.environ["SLURM_JOB_ID"]]
            answer = subprocess.run(command, capture_output=True, errors="replace", timeout=60)
            return counts_in(answer.stdout)
    return {}


def counts_in(details: str) -> dict[str, int]:
    return {
        name: sum(map(int, re.findall(r"\bgpu(?::[^:,(]+)?:(\d+)(?:\(|,|$)", resources)))
        for names, resources in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", details)
        for name in hosts.expand(names)
    }


def command(names: Sequence[str], counts: Mapping[str, int]) -> list[str]:
    count = counts.get(names[0])
    return [
        "srun",
        f"--nodes={len(names)}",
        f"--ntasks={len(names)}",
        "--ntasks-per-node=1",
        f"--nodelist={','.join(names)}",
        *([] if count is None else [f"--gpus={count}" if count else "--gres=none"]),
        # Or --hint, --threads-per-core or the site's default would bind the one task, and so all
        # of the node's ranks, to one CPU. Slurm still keeps the step to the job's CPUs.
        "--cpu-bind=none",
        "--job-name=muster",
        "--export=ALL",
        "--input=all",
        "--mpi=none",
        # Muster decides what the loss of a node means.
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--no-kill",
    ]


def environment(env: Mapping[str, str]) -> dict[str, str]:
    kept = {name: v for name, v in env.items() if name not in (*_PER_TASK, *_NOT_PER_NODE)}
    # As variables, which a Slurm older than 20.11 ignores. It would refuse the options.
    return kept | {"SLURM_OVERLAP": "1", "SLURM_WHOLE": "1"}
