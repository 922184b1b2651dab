"""What each user holds and has used, by which the scheduler takes turns."""

from collections.abc import Iterable, Mapping

from muster_proto.state_pb2 import Job, Usage

USAGE_HALF_LIFE_S = 24 * 3600


def gpus_in_use(jobs: Iterable[Job]) -> dict[str, int]:
    """By owner. A CPU job counts as one GPU on each node."""
    in_use: dict[str, int] = {}
    for job in jobs:
        in_use[job.info.owner] = in_use.get(job.info.owner, 0) + max(job.granted.max, 1) * len(
            job.parts
        )
    return in_use


def charge(usage: Usage, in_use: Mapping[str, int], now: float) -> None:
    elapsed = max(now - usage.at, 0) if usage.at else 0
    decay = 0.5 ** (elapsed / USAGE_HALF_LIFE_S)
    for owner in {*usage.gpu_seconds, *in_use}:
        usage.gpu_seconds[owner] = usage.gpu_seconds[owner] * decay + in_use.get(owner, 0) * elapsed
    usage.at = now
