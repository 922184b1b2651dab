"""A node's cores and memory, of which no more is promised than there is."""

import math
from typing import NamedTuple

from muster_proto import host_share
from muster_proto.hardware_pb2 import Machine
from muster_proto.host_share import HostShare
from muster_proto.util import quantities, text

NOTHING = HostShare()


class HostRoom(NamedTuple):
    whole: HostShare = NOTHING
    free: HostShare = NOTHING
    # What a job gets with each GPU, unless it asks otherwise.
    per_gpu: HostShare = NOTHING

    @classmethod
    def of(cls, machine: Machine) -> "HostRoom":
        whole = host_share.whole(machine)
        return cls(whole, whole, host_share.per_gpu(machine))

    def share(self, asked: HostShare, gpus: float) -> HostShare:
        return asked.or_default(self.per_gpu, gpus)

    def less(self, share: HostShare) -> "HostRoom":
        return self._replace(
            free=HostShare(*(a - b for a, b in zip(self.free, share, strict=True)))
        )

    def plus(self, share: HostShare) -> "HostRoom":
        return self.less(HostShare(-share.cpus, -share.memory_bytes))

    def could_hold(self, asked: HostShare) -> bool:
        return _within(asked, self.whole)

    def holds(self, asked: HostShare, gpus: float) -> bool:
        return _within(self.share(asked, gpus), self.free)

    def most_gpus(self, asked: HostShare) -> float:
        """How many GPUs' default shares are left. A look for a cause can overdraw a node."""
        amounts = zip(asked, self.per_gpu, self.free, strict=True)
        shares = (free // each for own, each, free in amounts if each and not own)
        return max(min(shares, default=math.inf), 0)

    def may_pass(self, asked: HostShare, gpus: float, ahead: HostShare, its_gpus: float) -> bool:
        """Whether a job can start and take nothing that the job `ahead` is waiting for."""
        if not any(asked) and not any(ahead):
            return True  # their shares come with their GPUs, whose own rule decides
        amounts = zip(self.share(asked, gpus), self.share(ahead, its_gpus), self.free, strict=True)
        return all(not ours or not its or ours + its <= free for ours, its, free in amounts)


def _within(share: HostShare, room: HostShare) -> bool:
    return all(not wanted or wanted <= there for wanted, there in zip(share, room, strict=True))


def describe(share: HostShare) -> str:
    cores = [text.counted(share.cpus, "core")] if share.cpus else []
    memory = [f"{quantities.size(share.memory_bytes)} of memory"] if share.memory_bytes else []
    return " and ".join(cores + memory)
