"""What one run of one of NVIDIA's tools says of a machine."""

import itertools
from dataclasses import dataclass, field

from muster_proto import hardware_pb2 as hw
from muster_proto.finding_pb2 import Pair

TOPOLOGY = "nvidia-smi topo -m"
PEER_ACCESS = "nvidia-smi topo -p2p"
BANDWIDTH = "p2pBandwidthLatencyTest"
SIMPLE = "simpleP2P"


@dataclass
class Stall:
    """The output ends where the tool was at work."""

    last_line: str
    # Whether that work was a direct copy.
    direct: bool
    # The pairs that had been copying directly by then.
    suspects: list[tuple[int, int]]


@dataclass
class Reading:
    tool: str
    file: str
    gpus: dict[int, hw.Gpu] = field(default_factory=dict)
    links: dict[tuple[int, int], hw.Link] = field(default_factory=dict)
    # Whether the output says how many GPUs there are.
    counted: bool = True
    # What the output lacks, in words.
    gaps: list[str] = field(default_factory=list)
    stall: Stall | None = None

    def gpu(self, index: int) -> hw.Gpu:
        return self.gpus.setdefault(index, hw.Gpu(index=index))

    def link(self, a: int, b: int) -> hw.Link:
        a, b = sorted((self.gpu(a).index, self.gpu(b).index))
        return self.links.setdefault((a, b), hw.Link(pair=Pair(a=a, b=b)))

    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(sorted(self.gpus), 2))

    def advertise(self, a: int, b: int, offered: bool) -> None:
        """P2P that is offered in either direction may get used."""
        link = self.link(a, b)
        link.advertised = link.advertised or offered
