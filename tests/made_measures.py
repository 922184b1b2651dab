"""Made-up measures of ranks, and the audit's review of them."""

from muster_analysis.audit import Audit
from muster_proto.job_pb2 import Attempt
from muster_proto.measures_pb2 import NodeMeasures, RankMeasures

GIB = 1 << 30
PLACE = {"file": "/home/user/train.py", "line": 7}


def block(data=0.0, compute=0.1, peers=0.0, **others):
    times = {"total_s": data + compute + peers, "data_s": data, "peers_s": peers}
    return times | {"own_data_s": data, "own_compute_s": compute} | others


def rank(number, blocks=None, world=2, workers=0, checks=(), **fields):
    """A healthy rank under DDP after 60 steps, unless told otherwise."""
    blocks = blocks or [block()] * 11
    replica = {"ranks": range(world), "trained_through": True, "made_at": PLACE, "checks": checks}
    usual = {
        "steps": 5 + 5 * len(blocks),
        "mean": blocks[-1],
        "blocks": [one | {"first_step": 6 + 5 * place} for place, one in enumerate(blocks)],
        "feed": {"loader": {"workers": workers, "made_at": PLACE}, "loaded_per_step": 32},
        "replicas": [replica],
        "cores": range(16),
        "threads": 1,
    }
    return RankMeasures(rank=number, **usual | fields)


def on_gpu(number, peaks=None, **fields):
    contexts = [{"gpu": g, "allocated_bytes": size} for g, size in (peaks or {number: GIB}).items()]
    return rank(number, **{"on_gpu": True, "gpus": [number], "contexts": contexts} | fields)


def review(*nodes, gpus=(), ended=True):
    """Each node is its measures, or just its ranks'."""
    attempt, audit = Attempt(ended_at=9 if ended else None), Audit()
    for index, node in enumerate(nodes):
        node = node if isinstance(node, NodeMeasures) else NodeMeasures(ranks=node)
        attempt.nodes.add(name=f"node{index}", ranks=len(node.ranks), gpus=gpus)
        audit.hear(index, node)
    return audit.review(attempt, 9)


def codes(*nodes, **options):
    return [found.code for found in review(*nodes, **options)[1]]


def only(*nodes, **options):
    [found] = review(*nodes, **options)[1]
    return found
