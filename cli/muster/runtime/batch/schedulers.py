"""What a scheduler's variables and files say of the allocation that this process is in."""

import enum
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from muster.errors import BadInput
from muster.runtime.batch import hosts

# Slurm's batch, interactive and extern steps have ids from here up.
_SPECIAL_STEPS = 0xFFFFFFF0


class Scheduler(enum.Enum):
    SLURM = "Slurm"
    PBS = "PBS"
    LSF = "LSF"
    GRID_ENGINE = "Grid Engine"


@dataclass(frozen=True)
class Step:
    """This process is one of the tasks that srun started."""

    node_rank: int
    task: int
    tasks: int


@dataclass(frozen=True)
class Allocation:
    scheduler: Scheduler
    key: str
    # The step's, in a step.
    hosts: tuple[str, ...]
    # This node's name among them. Empty on a login node.
    here: str
    # The GPUs' numbers, for each host of which the scheduler tells.
    gpus: Mapping[str, frozenset[int]] = field(default_factory=dict)
    step: Step | None = None
    # Something other than srun has started this command once for each slot or host.
    repeated: bool = False


def allocation_in(env: Mapping[str, str], host: str) -> Allocation | None:
    # Slurm first: it sets some of PBS's variables, for scripts that were written for PBS.
    for read in (_slurm, _pbs, _lsf, _grid_engine):
        if allocation := read(env, host):
            return allocation
    return None


def _slurm(env: Mapping[str, str], host: str) -> Allocation | None:
    if not (job := env.get("SLURM_JOB_ID")):
        return None
    task = _number(env, "SLURM_PROCID")
    in_step = "SLURM_STEP_NODELIST" in env and _number(env, "SLURM_STEP_ID") < _SPECIAL_STEPS
    gpus = env.get("SLURM_STEP_GPUS") or (None if in_step else env.get("SLURM_JOB_GPUS"))
    # `srun --pty bash` is a place to type commands in, as a batch script is.
    in_step = in_step and not ("SLURM_PTY_PORT" in env and task == 0)
    variable = "SLURM_STEP_NODELIST" if in_step else "SLURM_JOB_NODELIST"
    # A shell that ssh has entered the job by knows only the job's id.
    here = env.get("SLURMD_NODENAME") or ("" if variable in env else host)
    try:
        names = hosts.expand(env.get(variable, "")) or [here or host]
    except ValueError as error:
        raise BadInput(f"{variable}: {error}") from error
    here = here or _among(names, host)
    tasks = _number(env, "SLURM_STEP_NUM_TASKS") or len(names)
    return Allocation(
        Scheduler.SLURM,
        f"{job}.{env.get('SLURM_STEP_ID', '')}",
        tuple(names),
        here,
        {here: _numbers(gpus)} if gpus and "GPU-" not in gpus else {},
        Step(_number(env, "SLURM_NODEID"), task, tasks) if in_step else None,
        repeated=not in_step and _under_mpirun(env),
    )


def _pbs(env: Mapping[str, str], host: str) -> Allocation | None:
    if not (job := env.get("PBS_JOBID")):
        return None
    # The files are on the first node, and not always on the others.
    first = not env.get("PBS_NODENUM", "").strip("0")
    files = [env.get(name, "") for name in ("PBS_NODEFILE", "PBS_GPUFILE")]
    nodes = _first_words(files[0]) if files[0] and (first or os.path.exists(files[0])) else []
    names = _unique(nodes, host)
    gpus: dict[str, frozenset[int]] = {}
    for line in _first_words(files[1]) if os.path.exists(files[1]) else ():
        if match := re.fullmatch(r"(.+)-gpu(\d{1,4})", line):
            name = _among(names, match[1])
            gpus[name] = gpus.get(name, frozenset()) | {int(match[2])}
    spawned = not first or env.get("PBS_TASKNUM", "1").lstrip("0") != "1"
    repeated = spawned or _under_mpirun(env)
    return Allocation(Scheduler.PBS, job, names, _among(names, host), gpus, repeated=repeated)


def _lsf(env: Mapping[str, str], host: str) -> Allocation | None:
    if not (job := env.get("LSB_JOBID")):
        return None
    # Each host is followed by its count of slots.
    listed = env.get("LSB_MCPU_HOSTS", "").split()[::2] or env.get("LSB_HOSTS", "").split()
    if not listed and env.get("LSB_DJOB_HOSTFILE"):
        listed = _first_words(env["LSB_DJOB_HOSTFILE"])
    names = _unique(listed, host)
    repeated = "LSF_PM_TASKID" in env or _under_mpirun(env)
    return Allocation(Scheduler.LSF, job, names, _among(names, host), repeated=repeated)


def _grid_engine(env: Mapping[str, str], host: str) -> Allocation | None:
    if not (env.get("JOB_ID") and env.get("SGE_JOB_SPOOL_DIR")):
        return None
    listed = env.get("PE_HOSTFILE")
    names = _unique(_first_words(listed) if listed else (), host)
    here = _among(names, host)
    # The usual prolog sets this to indices. A resource map's ids are names: see resource_maps.
    granted = next((v for n, v in env.items() if re.fullmatch(r"(?i)SGE_gpus?", n)), "")
    gpus = {here: _numbers(granted)} if re.fullmatch(r" *[0-9][0-9, ]*", granted) else {}
    return Allocation(
        Scheduler.GRID_ENGINE, env["JOB_ID"], names, here, gpus, repeated=_under_mpirun(env)
    )


def first_pod(env: Mapping[str, str], full_name: str, *, needed: bool) -> tuple[int, str] | None:
    """In a Kubernetes Indexed Job: this pod's index, and the name of pod 0 if that is `needed`."""
    match = re.fullmatch(r"([^.]+)-(\d+)(\..+)?", full_name)
    if not match or match[2] != env.get("JOB_COMPLETION_INDEX"):
        return None
    if needed and not match[3]:
        raise BadInput(
            f"the pod {full_name} has no subdomain, so it cannot find {match[1]}-0; give the Job's "
            "pods `subdomain:` with the name of a headless Service, or use --master-addr"
        )
    return int(match[2]), f"{match[1]}-0{match[3] or ''}"


def _under_mpirun(env: Mapping[str, str]) -> bool:
    return max(_number(env, "OMPI_COMM_WORLD_SIZE"), _number(env, "PMI_SIZE")) > 1


def _number(env: Mapping[str, str], name: str) -> int:
    value = env.get(name, "")
    return int(value) if value.isascii() and value.isdigit() else 0


def _numbers(listed: str) -> frozenset[int]:
    spans = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", listed, re.ASCII)
    return frozenset(n for low, high in spans for n in range(int(low), int(high or low) + 1))


def _first_words(path: str) -> list[str]:
    return [words[0] for _, words in hosts.lines_of(path)]


def _unique(names: Iterable[str], default: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names)) or (default,)


def _among(names: Iterable[str], host: str) -> str:
    return next((name for name in names if hosts.same_host(name, host)), "")
