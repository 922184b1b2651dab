"""A job's part of a node's cores and memory. The scheduler counts what the worker enforces."""

from collections.abc import Iterable
from typing import NamedTuple

from muster_proto import specs
from muster_proto.hardware_pb2 import Gpu, Machine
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

    def on_shared_gpu(self, per_gpu: "HostShare", part: float) -> "HostShare":
        """With the default for that part of a GPU filled in, which is at least one core."""
        share = self.or_default(per_gpu, part)
        return share._replace(cpus=share.cpus or min(per_gpu.cpus, 1)) if part else self


def part_of_gpu(share_bytes: int, gpus: Iterable[Gpu]) -> float:
    """Of the node's largest, so that it is known before the job has a GPU. Zero for no share."""
    return share_bytes and share_bytes / max([share_bytes, *(gpu.memory_bytes for gpu in gpus)])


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
    if gpus and machine.isolation.split_by_gpu and not machine.gpus:
        return whole(machine)  # while the driver is away, the job's part could be any
    each, part = per_gpu(machine), part_of_gpu(specs.share_bytes(spec), machine.gpus)
    return asked_by(spec).on_shared_gpu(each, part).or_default(each, gpus)
