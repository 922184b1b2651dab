"""What this `muster run` is: the whole job, one of its nodes, or the one that starts the nodes."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from muster.errors import BadInput
from muster.runtime.batch.schedulers import Allocation, Scheduler
from muster.spec.options import RunOptions, parse_duration, parse_range
from muster_proto.util import text

# torchrun's own.
JOIN_S, LAST_CALL_S, STATIC_PORT, C10D_PORT = 600.0, 30.0, 29500, 29400
# For nodes that one command has started together.
JOIN_TOGETHER_S = 120.0
REJOIN_S = 60.0
# Below the kernel's ephemeral range, and clear of the ports that Muster gives torchrun.
PORTS = range(26000, 28000)
PORTS_TRIED = 5


@dataclass(frozen=True)
class NodeRole:
    """One of several nodes."""

    min_nodes: int
    max_nodes: int
    # Absent if any will do.
    rank: int | None
    # Node 0 is at one of these addresses, on the first of these ports that was free.
    addresses: Sequence[str]
    ports: Sequence[int]
    join_s: float
    last_call_s: float
    rejoin_s: float = 0
    key: str = ""
    # By node rank, if one command started them all.
    hosts: Sequence[str] = ()


@dataclass(frozen=True)
class Start:
    hosts: Sequence[str]
    # Absent for ssh.
    scheduler: Scheduler | None


class SaidByAnother(BadInput):
    """Every task has the same fault, and the first says so."""

    def show(self, file: object = None) -> None:
        pass


def decide(
    options: RunOptions,
    allocation: Allocation | None,
    listed: Sequence[str],
    pod: tuple[int, str] | None,
    arguments: Sequence[str],
    *,
    can_start_step: bool,
) -> NodeRole | Start | None:
    """`listed` are the hosts of --hosts or --hostfile. None means that the job is this node's."""
    high, step = parse_range(options.nnodes)[1], allocation.step if allocation else None
    if allocation and step and step.tasks > len(allocation.hosts) and high != step.tasks:
        raise _too_many_tasks(allocation, arguments)
    if listed:
        if options.standalone or (step and step.tasks > 1):
            raise BadInput("--hosts starts the nodes itself; use it without srun and --standalone")
        return Start(_first(listed, options), None)
    if options.standalone or (_given(options, "nnodes") and high == 1):
        return _on_one_node(options, allocation)
    if (
        allocation
        and step
        and 1 < step.tasks == len(allocation.hosts)
        and _allows(options, step.tasks)
    ):
        return together(options, allocation.hosts, allocation.key, step.node_rank, [])
    if _is_by_hand(options, allocation, pod):
        return _by_hand(options, pod)
    if options.node_rank:
        raise BadInput(f"--node-rank {options.node_rank} needs --nnodes and --master-addr")
    if allocation and not step:
        return _start_in(allocation, options, can_start_step=can_start_step)
    if step and not (step.tasks == 1 and _allows(options, 1)):
        raise BadInput(
            f"--nnodes is {options.nnodes}, but srun started {text.counted(step.tasks, 'task')}; "
            "leave --nnodes out"
        )
    if not _allows(options, 1):
        raise BadInput(
            f"--nnodes {options.nnodes} needs a way to the other nodes: run it on each with "
            "--node-rank and --master-addr, list them with --hosts, or use `muster submit`"
        )
    return None


def _given(options: RunOptions, name: str) -> bool:
    return name in options.model_fields_set


def _allows(options: RunOptions, nodes: int) -> bool:
    low, high = parse_range(options.nnodes)
    return not _given(options, "nnodes") or low <= nodes <= high


def _on_one_node(options: RunOptions, allocation: Allocation | None) -> Start | None:
    if not _allows(options, 1) or (options.node_rank and not options.standalone):
        wrong = "--standalone" if options.standalone else f"--node-rank {options.node_rank}"
        raise BadInput(f"{wrong} does not go with --nnodes {options.nnodes}")
    if allocation and allocation.scheduler is Scheduler.SLURM and not allocation.here:
        return Start(allocation.hosts[:1], Scheduler.SLURM)  # this is a login node
    return None


def _is_by_hand(
    options: RunOptions, allocation: Allocation | None, pod: tuple[int, str] | None
) -> bool:
    """Whether something other than Muster starts a `muster run` on each node."""
    numbered = _given(options, "node_rank")
    if parse_range(options.nnodes)[1] == 1:
        return False
    batch = allocation and allocation.scheduler is Scheduler.SLURM and not allocation.step
    if allocation and batch and allocation.hosts[1:] and not (numbered or allocation.repeated):
        return False  # torchrun's usual line for Slurm, with srun taken away
    return bool(endpoint(options)[0] or pod or (numbered and not _allows(options, 1)))


def together(
    options: RunOptions, hosts: Sequence[str], key: str, rank: int, addresses: Sequence[str]
) -> NodeRole:
    """A node among those that one command has started, whose ports follow from its `key`."""
    address, port = endpoint(options)
    low = parse_range(options.nnodes)[0] if _given(options, "nnodes") else len(hosts)
    digest = hashlib.sha256(key.encode()).digest()
    ports = [
        PORTS[int.from_bytes(digest[2 * n : 2 * n + 2], "big") % len(PORTS)]
        for n in range(PORTS_TRIED)
    ]
    return NodeRole(
        low,
        len(hosts),
        rank,
        list(dict.fromkeys(filter(None, [address, *(addresses or hosts[:1])]))),
        list(dict.fromkeys(filter(None, [port, *ports]))),
        _join_s(options) or JOIN_TOGETHER_S,
        _setting_s(options, "last_call_timeout") or LAST_CALL_S,
        key=key,
        hosts=list(hosts),
    )


def endpoint(options: RunOptions) -> tuple[str, int | None]:
    given = (options.rdzv_endpoint or "").strip()
    if not given:
        return (options.master_addr or "").strip().strip("[]"), options.master_port
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:\s]*))(?::(\d{1,5}))?", given)
    if not match or int(match[3] or 0) > 65535:
        raise BadInput(f"--rdzv-endpoint: '{given}' is not HOST or HOST:PORT")
    return match[1] or match[2], int(match[3]) if match[3] else options.master_port


def _by_hand(options: RunOptions, pod: tuple[int, str] | None) -> NodeRole | None:
    low, high = parse_range(options.nnodes)
    address, port = endpoint(options)
    if options.rdzv_backend not in (None, "static", "c10d"):
        raise BadInput(
            f"Muster's nodes meet at node 0, not through {options.rdzv_backend}; "
            "use --rdzv-backend c10d, with one of the nodes as --rdzv-endpoint"
        )
    if port == 0:
        if low == 1:
            return None
        raise BadInput("with port 0 the other nodes could not find node 0; choose a port")
    c10d = options.rdzv_backend == "c10d"
    # As in torchrun, the c10d form ignores --node-rank.
    rank = options.node_rank if _given(options, "node_rank") and not c10d else None
    if pod and rank is None and not (c10d and address):
        rank = pod[0]
    if rank is not None and rank >= high:
        raise BadInput(
            f"--node-rank counts from 0, so with --nnodes {options.nnodes} it cannot be {rank}"
        )
    join_s = _join_s(options) or JOIN_S
    return NodeRole(
        low,
        high,
        rank,
        [address or (pod[1] if pod else "127.0.0.1")],
        [port or (C10D_PORT if c10d else STATIC_PORT)],
        join_s,
        _setting_s(options, "last_call_timeout") or LAST_CALL_S,
        rejoin_s=(_join_s(options) or REJOIN_S) if options.max_restarts else 0,
    )


def _start_in(allocation: Allocation, options: RunOptions, *, can_start_step: bool) -> Start | None:
    hosts, slurm = _first(allocation.hosts, options), allocation.scheduler is Scheduler.SLURM
    if list(hosts) == [allocation.here] and not (slurm and can_start_step):
        return None  # on one node a step is needed only for Slurm's warnings, which go to steps
    if allocation.repeated:
        raise BadInput(
            f"under {allocation.scheduler.value}, put `muster run` once in the job's script, with "
            "no mpirun, pbsdsh or blaunch before it: it starts the other nodes itself"
        )
    return Start(hosts, allocation.scheduler)


def _first(hosts: Sequence[str], options: RunOptions) -> Sequence[str]:
    low, high = parse_range(options.nnodes)
    if low > len(hosts):
        have = text.counted(len(hosts), "node")
        raise BadInput(
            f"--nnodes is {options.nnodes}, but there is only {', '.join(hosts[:20])}: {have}"
        )
    return hosts[:high] if _given(options, "nnodes") else hosts


def _too_many_tasks(allocation: Allocation, arguments: Sequence[str]) -> BadInput:
    assert allocation.step, "only a step has tasks"
    nodes, command = len(allocation.hosts), shlex.join(["muster", "run", *arguments])
    return (SaidByAnother if allocation.step.task else BadInput)(
        f"srun started {allocation.step.tasks} tasks on {text.counted(nodes, 'node')}, but Muster "
        "starts the ranks itself and needs one task on each node. In a batch script, use just\n"
        f"    {command}\n"
        "or, with GPUs that were asked for by --gpus-per-node or --gres,\n"
        f"    srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 {command}"
    )


def setting(options: RunOptions, name: str) -> str | None:
    """One of --rdzv-conf's."""
    pairs = (entry.partition("=") for entry in (options.rdzv_conf or "").split(","))
    return {key.strip(): value.strip() for key, _, value in pairs}.get(name)


def _setting_s(options: RunOptions, name: str) -> float | None:
    try:
        return (
            None if (value := setting(options, name)) is None else max(parse_duration(value), 0.1)
        )
    except ValueError as error:
        raise BadInput(f"--rdzv-conf {name}: {error}") from error


def _join_s(options: RunOptions) -> float | None:
    return (
        options.join_timeout
        or _setting_s(options, "join_timeout")
        or _setting_s(options, "timeout")
    )
