"""A job's part of a node's cores and memory. The scheduler counts what the worker enforces."""

from typing import NamedTuple

from muster_proto.hardware_pb2 import Machine
from muster_proto.job_pb2 import JobSpec


class HostShare(NamedTuple):
    """Zero is neither promised nor limited."""

    cpus: int = 0
    memory_bytes: int = 0

    def or_default(self, per_gpu: "HostShare", gpus: float) -> "HostShare":
        return HostShare(
            self.cpus or int(per_gpu.cpus * gpus),
            self.memory_bytes or int(per_gpu.memory_bytes * gpus),
        )


def asked_by(spec: JobSpec) -> HostShare:
    return HostShare(spec.cpus, spec.memory_bytes)


def whole(machine: Machine) -> HostShare:
    return HostShare(machine.cpus, machine.isolation.memory_bytes)


def per_gpu(machine: Machine) -> HostShare:
    if not (machine.isolation.split_by_gpu and machine.gpus):
        return HostShare()
    return HostShare(*(amount // len(machine.gpus) for amount in whole(machine)))


def share_of(spec: JobSpec, machine: Machine, gpus: int) -> HostShare:
    """`machine` has all of the node's GPUs, and the job has `gpus` of them."""
    return asked_by(spec).or_default(per_gpu(machine), gpus)
