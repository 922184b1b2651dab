"""What all nodes of a job must have in common, since node 0 plans and watches for them all."""

import importlib.metadata
import json
import math

from muster.runtime.roles import NodeRole
from muster.spec.options import RunOptions, flag
from muster_proto import job_pb2
from muster_proto.job_pb2 import JobSpec
from muster_proto.specs import environment_of
from muster_worker.attempt.order_checks import PLAN_VARIABLES

_OPTIONS = (
    "gpus", "nproc_per_node", "max_restarts", "exec", "share_gpus", "wait", "hang_timeout",
    "busy_timeout", "on_hang", "time", "shutdown_timeout", "no_preflight", "rdzv_id", "stop_on",
)  # fmt: skip
_EACH_NODES_OWN = ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


def terms_of(
    options: RunOptions, spec: JobSpec, role: NodeRole, *, simulated: bool
) -> dict[str, str]:
    count = dict.fromkeys((role.min_nodes, role.max_nodes))
    terms = {
        "Muster": importlib.metadata.version("gpu-muster"),
        "torch": json.loads(spec.torch_build)[0],
        "--nnodes": ":".join(map(str, count)),
    }
    for name in _OPTIONS:
        if (value := getattr(options, name)) != RunOptions.model_fields[name].default:
            terms[flag(name)] = _spelt(value)
    dry_run = spec.purpose == job_pb2.PURPOSE_DRY_RUN
    terms |= {name: "" for name, on in (("--dry-run", dry_run), ("--simulate", simulated)) if on}
    env = environment_of(spec)
    return terms | {n: env[n] for n in PLAN_VARIABLES if n in env and n not in _EACH_NODES_OWN}


def _spelt(value: object) -> str:
    if isinstance(value, list):
        return ",".join(value)
    if isinstance(value, float):
        return "off" if math.isinf(value) else f"{value:g}s"
    return "" if value is True else ascii(value).strip("'")
