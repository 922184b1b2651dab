"""What a queued job asks for, in the terms that placement cares about."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster_coordinator.scheduling import host_room
from muster_coordinator.scheduling.host_room import NOTHING
from muster_proto import hardware_pb2 as hw
from muster_proto import specs
from muster_proto.host_share import HostShare, asked_by
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.util import quantities, text

ALL = -1


class Need(NamedTuple):
    """All that placement cares about. Many jobs have the same one, and share an answer."""

    # On each node. ALL is every matching GPU that the node has.
    min_gpus: int
    max_gpus: int
    min_nodes: int = 1
    max_nodes: int = 1
    # For a job with no GPU.
    cpus: int = 0
    model: str = ""
    memory_bytes: int = 0
    shares: bool = False
    only: frozenset[str] = frozenset()
    excluded: frozenset[str] = frozenset()
    # What --cpus and --memory ask for.
    host: HostShare = NOTHING
    # Of one GPU that it shares, with its contexts.
    share_bytes: int = 0


class Waiting(NamedTuple):
    id: str
    owner: str
    priority: int
    # Its place in the order of submission.
    order: int
    queued_at: float
    need: Need
    time_limit_s: float = math.inf
    sweep: str = ""
    preemptible: bool = False
    may_preempt: bool = True
    # It would run beyond its owner's limit.
    borrows: bool = False


def need_of(spec: JobSpec, excluded: Iterable[str], cluster_has_gpus: bool) -> Need:
    request = spec.gpus
    if request.kind == GpuRequest.KIND_ALL:
        gpus = ALL, ALL
    elif request.kind == GpuRequest.KIND_DEFAULT:
        wants = cluster_has_gpus or spec.gpu_model or spec.gpu_memory_bytes
        gpus = (request.min, request.max or (ALL if spec.rank_per_cpu else 1)) if wants else (0, 0)
    else:
        gpus = request.min, request.max
    need = Need(
        *gpus,
        min_nodes=max(spec.min_nodes, 1),
        max_nodes=max(spec.max_nodes, spec.min_nodes, 1),
        cpus=0 if gpus[1] else spec.cpus or spec.ranks_per_node or 1,
        model=spec.gpu_model.lower(),
        memory_bytes=spec.gpu_memory_bytes,
        shares=spec.share_gpus,
        only=frozenset(spec.node_names),
        excluded=frozenset(excluded),
        host=asked_by(spec),
        share_bytes=specs.share_bytes(spec),
    )
    return _shared(need)


@functools.lru_cache(maxsize=256)
def _shared(need: Need) -> Need:
    """One object for equal needs, which a long queue then compares at a glance."""
    return need


def matches(need: Need, gpu: hw.Gpu) -> bool:
    # A "24 GB" card reports a little less than 24 GiB.
    large = gpu.memory_bytes >= max(0.9 * need.memory_bytes, need.share_bytes)
    return large and need.model in gpu.model.lower()


def count_matching(need: Need, gpus: Sequence[hw.Gpu]) -> int:
    choosy = need.model or need.memory_bytes or need.share_bytes
    return sum(matches(need, gpu) for gpu in gpus) if choosy else len(gpus)


def describe(need: Need) -> str:
    gpus = "all GPUs" if need.min_gpus == ALL else text.counted(need.min_gpus, "GPU")
    wanted = gpus if need.max_gpus else text.counted(need.cpus, "core")
    if need.share_bytes:
        wanted = f"{quantities.size(need.share_bytes)}, contexts included, of a GPU"
    wanted += f" matching '{need.model}'" if need.model else ""
    wanted += f" with {need.memory_bytes / 2**30:.0f} GiB" if need.memory_bytes else ""
    host = need.host if need.max_gpus else need.host._replace(cpus=0)
    wanted += f" plus {host_room.describe(host)}" if any(host) else ""
    wanted += f" on each of {need.min_nodes} nodes" if need.min_nodes > 1 else ""
    return wanted + (f" on {' or '.join(sorted(need.only))}" if need.only else "")
