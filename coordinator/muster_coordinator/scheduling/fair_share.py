"""What each user holds and has used, by which the scheduler takes turns."""

import collections
from collections.abc import Mapping

from muster_proto.state_pb2 import Job, Usage

USAGE_HALF_LIFE_S = 24 * 3600


class InUse:
    """A CPU job counts as one GPU on each node."""

    def __init__(self) -> None:
        self.by_owner: collections.Counter[str] = collections.Counter()
        self._by_job: dict[str, int] = {}

    def count(self, job: Job) -> None:
        """Each job that is added or changed."""
        self.by_owner[job.info.owner] -= self._by_job.pop(job.info.id, 0)
        if gpus := max(job.granted.max, 1) * len(job.parts):
            self.by_owner[job.info.owner] += gpus
            self._by_job[job.info.id] = gpus
        if not self.by_owner[job.info.owner]:
            del self.by_owner[job.info.owner]


def charge(usage: Usage, in_use: Mapping[str, int], now: float) -> None:
    elapsed = max(now - usage.at, 0) if usage.at else 0
    decay = 0.5 ** (elapsed / USAGE_HALF_LIFE_S)
    for owner in {*usage.gpu_seconds, *in_use}:
        usage.gpu_seconds[owner] = usage.gpu_seconds[owner] * decay + in_use.get(owner, 0) * elapsed
    usage.at = now
