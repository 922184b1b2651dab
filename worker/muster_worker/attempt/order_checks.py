"""What a node of a `muster run` accepts from node 0: a plan, and never anything to run.

An order is copied field by field, so that a field that is added later is left out until it is
listed here.
"""

import ipaddress
import re
from collections.abc import Iterable, Mapping

from muster_proto import job_pb2, specs
from muster_proto.hardware_pb2 import Machine
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment, Placement, Rendezvous
from muster_proto.util import text

MAX_RANKS = 9999

_INTERFACE = r"\w[\w.:@-]{0,14}"
_UUID = r"GPU-[0-9a-fA-F-]{36}"
PLAN_VARIABLES = {
    "NCCL_P2P_DISABLE": "1",
    "NCCL_P2P_LEVEL": "NVL|PIX|PXB|PHB|SYS",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_NET_GDR_LEVEL": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_CUMEM_HOST_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": f"={_INTERFACE}",
    "GLOO_SOCKET_IFNAME": _INTERFACE,
    "CUDA_VISIBLE_DEVICES": f"{_UUID}(,{_UUID})*",
}
_AS_THEY_ARE = (
    "attempt_id", "attempt_number", "job_id", "step", "survey", "probe", "reach", "rehearse",
    "launch", "stop", "signals", "stack_requests", "nodes", "hold",
)  # fmt: skip


class NotAPlan(Exception):
    pass


def checked(order: Assignment, own: JobSpec) -> Assignment:
    """The order, for this node's own command. Raises NotAPlan."""
    given = {field.name: value for field, value in order.ListFields()}
    taken = Assignment(spec=own, **{name: given[name] for name in _AS_THEY_ARE if name in given})
    _require(re.fullmatch(r"r\d{1,12}", taken.job_id), "the job id", taken.job_id)
    for placement in _placements(taken):
        _check_variables(placement.env)
    for meeting in (taken.rehearse.rendezvous, taken.launch.rendezvous):
        _check_rendezvous(meeting, own)
    for peer in taken.reach.peers:
        for interface in peer.interfaces:
            _check_address(interface.address)
    known = (0, *specs.ENDING_SIGNALS, *specs.WARNING_SIGNALS)
    for number in (taken.stop.signal, *taken.signals):
        _require(number in known, "the signal", number)
    if taken.HasField("launch"):
        ranks = taken.launch.ranks
        fits = ranks == own.ranks_per_node if own.ranks_per_node else 0 < ranks <= MAX_RANKS
        _require(fits, "the count of ranks", ranks)
        taken.launch.dry_run |= own.purpose != job_pb2.PURPOSE_RUN
    return taken


def check_gpus(order: Assignment, machine: Machine) -> None:
    """`machine` is the survey, which holds only the GPUs that the job may use."""
    placements = list(_placements(order))
    numbers = {gpu for placement in placements for gpu in placement.gpus}
    numbers |= {gpu for pair in order.probe.pairs for gpu in (pair.a, pair.b)}
    for number in numbers - {gpu.index for gpu in machine.gpus}:
        _require(False, "GPU", number)
    for placement in placements:
        uuids = {gpu.uuid for gpu in machine.gpus if gpu.index in placement.gpus}
        for uuid in filter(None, placement.env.get("CUDA_VISIBLE_DEVICES", "").split(",")):
            _require(uuid in uuids, "GPU", uuid)


def _placements(order: Assignment) -> Iterable[Placement]:
    return order.hold, order.reach.placement, order.rehearse.placement, order.launch.placement


def _check_variables(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        allowed = name in PLAN_VARIABLES and re.fullmatch(PLAN_VARIABLES[name], value, re.ASCII)
        _require(allowed, "the variable", f"{name}={value}")


def _check_rendezvous(meeting: Rendezvous, own: JobSpec) -> None:
    if meeting.ByteSize():
        _check_address(meeting.address)
        _require(0 < meeting.port < 65536, "the port", meeting.port)
        place = f"{meeting.node_rank} of {meeting.nodes}"
        _require(0 <= meeting.node_rank < meeting.nodes <= own.max_nodes, "the node rank", place)


def _check_address(address: str) -> None:
    try:
        ipaddress.IPv4Address(address)
    except ValueError:
        _require(False, "the address", address)


def _require(condition: object, what: str, value: object) -> None:
    if not condition:
        shown = text.printable(str(value))[:100]
        raise NotAPlan(f"node 0 sent {what} {shown}, which is no part of a plan for this node")
