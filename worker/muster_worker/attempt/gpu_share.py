"""Measuring what a job holds of a GPU that it shares."""

import contextlib

import psutil

from muster_proto.node_pb2 import AttemptStatus
from muster_worker.hardware import Hardware


async def follow(hardware: Hardware, gpu: int, shim_pid: int, status: AttemptStatus) -> None:
    """Memory that cannot be put down to the job's own processes is not held against it."""

    def own_pids() -> set[int]:
        try:
            return {child.pid for child in psutil.Process(shim_pid).children(recursive=True)}
        except psutil.Error:
            return set()

    async with contextlib.aclosing(hardware.memory_held(gpu, own_pids)) as amounts:
        async for amount in amounts:
            status.share_used_bytes = max(status.share_used_bytes, amount)
