"""Where a `muster run` finds itself: on which node, in which allocation, and started by what."""

import asyncio
import os
import shutil
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from muster import places
from muster.errors import BadInput
from muster.runtime import roles
from muster.runtime.batch import hosts, resource_maps, schedulers
from muster.runtime.batch.schedulers import Allocation, Scheduler
from muster.runtime.parent_pipe import ParentPipe
from muster.runtime.roles import NodeRole, Start
from muster.spec.options import RANK_PER_GPU, RunOptions, parse_range
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.util import text
from muster_worker.hardware import Hardware
from muster_worker.hardware.visibility import Allotment


@dataclass(frozen=True)
class Ticket:
    """What another `muster run` gave this one, which it started."""

    # Absent under srun, whose variables say it, and on a node that is alone.
    role: NodeRole | None
    allotment: Allotment | None
    parent: ParentPipe | None
    problem: str


@dataclass(frozen=True)
class Node:
    name: str
    allocation: Allocation | None
    allotment: Allotment | None

    @property
    def twin(self) -> str:
        """Which of the machines that one machine file describes it is."""
        return self.name if self.allocation else ""


def this_node(ticket: Ticket | None = None) -> Node:
    allocation = schedulers.allocation_in(os.environ, os.uname().nodename)
    allotment = ticket.allotment if ticket else None
    if allocation and not (allotment and allotment.gpus):
        allotment = Allotment(allocation.gpus.get(allocation.here))
    name = allocation.here if allocation and allocation.step else ""
    if ticket and ticket.role and ticket.role.rank is not None:
        name = ticket.role.hosts[ticket.role.rank]
    return Node(
        name or os.environ.get("SLURMD_NODENAME") or places.host_name(), allocation, allotment
    )


def with_granted_gpus(node: Node, hardware: Hardware, spec: JobSpec) -> Node:
    """Adds the GPUs of a Grid Engine resource map. Raises BadInput rather than guess at them."""
    allocation, granted = node.allocation, resource_maps.granted(os.environ)
    if not (granted and allocation and allocation.scheduler is Scheduler.GRID_ENGINE):
        return node
    if allocation.gpus or (spec.gpus.kind == GpuRequest.KIND_COUNT and not spec.gpus.max):
        return node
    variable, ids = granted
    of_host = resource_maps.ids_of_host(variable, allocation.here or node.name)
    found = resource_maps.indices(ids, of_host, asyncio.run(hardware.inventory()).gpus)
    if found is not None:
        return replace(node, allotment=Allotment(frozenset(found)))
    if any(entry.startswith(b"CUDA_VISIBLE_DEVICES=") for entry in spec.environment):
        return node
    raise BadInput(
        f"Grid Engine granted '{text.printable(' '.join(ids))}' in {variable}, which does not say "
        "which of this machine's GPUs are the job's; ask your administrator what the ids mean, and "
        "set CUDA_VISIBLE_DEVICES to match"
    )


def role_of(
    options: RunOptions, arguments: Sequence[str], node: Node, ticket: Ticket | None
) -> tuple[NodeRole | Start | None, RunOptions]:
    """With the options as the allocation or the hostfile completes them."""
    listed = {} if ticket else _listed(options)
    pod = None
    if "JOB_COMPLETION_INDEX" in os.environ and parse_range(options.nnodes)[1] > 1:
        known = bool(roles.endpoint(options)[0])
        pod = schedulers.first_pod(
            os.environ, socket.getfqdn(socket.gethostname()), needed=not known
        )
    role: NodeRole | Start | None
    in_step = node.allocation and node.allocation.step and not (options.hosts or options.hostfile)
    if ticket and (ticket.role or not in_step):
        role = ticket.role
    else:
        # A step would take the terminal away from a debugger.
        can_start_step = bool(shutil.which("srun")) and not (sys.stdin and sys.stdin.isatty())
        role = roles.decide(
            options, node.allocation, list(listed), pod, arguments, can_start_step=can_start_step
        )
    given = listed or pod or ticket or (node.allocation and not options.standalone)
    if given and options.gpus is None and options.nproc_per_node is None:
        options = options.model_copy(update={"nproc_per_node": _slots(listed) or RANK_PER_GPU})
    return role, options


def _listed(options: RunOptions) -> dict[str, int | None]:
    if options.hosts and options.hostfile:
        raise BadInput("--hosts and --hostfile cannot be used together")
    if options.hostfile is not None:
        return hosts.read_hostfile(options.hostfile)
    try:
        listed = hosts.expand(",".join(options.hosts))
    except ValueError as error:
        raise BadInput(f"--hosts: {error}") from error
    if options.hosts and not listed:
        raise BadInput("--hosts names no host")
    return dict.fromkeys(listed)


def _slots(listed: dict[str, int | None]) -> str | None:
    counts = set(listed.values())
    if len(counts) > 1:
        raise BadInput(
            "the hostfile gives its hosts different slots; give --nproc-per-node N, or --gpus all"
        )
    return next((str(count) for count in counts if count), None)
