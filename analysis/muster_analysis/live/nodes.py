"""A node's GPUs as the live views show them: their health, their readings and who is on them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from muster_analysis.findings import NOTE
from muster_analysis.planning import health
from muster_proto import hardware_pb2 as hw
from muster_proto.finding_pb2 import Finding
from muster_proto.live_pb2 import LiveGpu, LiveNode

# GPUs are read every two seconds.
STALE_S = 10.0


class Tenant(NamedTuple):
    """A job on a GPU."""

    job_id: str
    # The account that its processes run as. Empty for the account of a `muster run`.
    user: str


def first_line(found: Finding) -> Finding:
    return Finding(code=found.code, severity=found.severity, summary=found.summary)


def of_machine(name: str, machine: hw.Machine) -> LiveNode:
    """As the inventory has it, with no readings and no jobs."""
    node = LiveNode(name=name, simulated=machine.simulated)
    shown = set()
    for gpu in machine.gpus:
        live = node.gpus.add(
            index=gpu.index,
            uuid=gpu.uuid,
            model=gpu.model,
            memory_bytes=gpu.memory_bytes or None,
            foreign=gpu.holders,
        )
        if fault := health.fault_of(gpu):
            live.fault, live.drained = gpu.quarantine or fault.summary, bool(gpu.quarantine)
            shown.add(fault.summary)
        live.free = not (fault or gpu.holders)
    for found in health.examine(machine):
        if found.severity > NOTE and found.code != "gpu-busy" and found.summary not in shown:
            node.findings.append(first_line(found))
            node.findings[-1].pairs.extend(found.pairs)
    return node


def add_reading(gpu: LiveGpu, reading: hw.Gpu, age_s: float) -> None:
    known = False
    for field in ("used_bytes", "utilisation_percent", "temperature_c"):
        if reading.HasField(field):
            setattr(gpu, field, getattr(reading, field))
            known = True
    gpu.stale = known and age_s >= STALE_S


def set_processes(gpu: LiveGpu, processes: Sequence[hw.Holder]) -> None:
    """In place of the inventory's, which are older. NVML does not show Muster's claims."""
    if processes or gpu.foreign:
        claims = [holder for holder in gpu.foreign if holder.claim and not processes]
        gpu.ClearField("foreign")
        gpu.foreign.extend(processes or claims)
        gpu.free = gpu.free and not gpu.foreign


def add_tenants(gpu: LiveGpu, tenants: Iterable[Tenant]) -> None:
    """Any process of a job's user is taken for the job's, as is one whose user is unknown."""
    for tenant in tenants:
        gpu.jobs.append(tenant.job_id)
        gpu.free = False
        if gpu.foreign:
            others = [h for h in gpu.foreign if tenant.user and h.user not in ("", tenant.user)]
            gpu.ClearField("foreign")
            gpu.foreign.extend(others)


def describe_process(holder: hw.Holder) -> str:
    """Such as "ada: python train.py (pid 4711)"."""
    name = "a `muster run`" if holder.claim else holder.command or "a process"
    return (holder.user and f"{holder.user}: ") + name + f" (pid {holder.pid})" * bool(holder.pid)
