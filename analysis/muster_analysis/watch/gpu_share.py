"""A job that outgrows its share of a GPU."""

import re
from collections.abc import Iterable

from muster_analysis.findings import ERROR, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import AttemptNode
from muster_proto.util.quantities import size

CODE = "limit-exceeded"

_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) (bytes|[KMG]iB)"
_REFUSAL = re.compile(rf"Tried to allocate {_AMOUNT}.{{0,80}}? of which {_AMOUNT} is free")


def outgrown(node: AttemptNode, used_bytes: int) -> Finding | None:
    if not 0 < node.share_bytes < used_bytes:
        return None
    summary = (
        f"the job holds {size(used_bytes)} of a shared GPU, and was promised "
        f"{size(node.share_bytes)} with its contexts"
    )
    return finding(CODE, ERROR, summary, gpus=node.gpus)


def refused_by_torch(node: AttemptNode, crashes: Iterable[Finding]) -> list[Finding]:
    """If the GPU had the memory that torch refused, the share was the reason."""
    for crash in crashes if node.share_bytes else ():
        said = _REFUSAL.search(" ".join([crash.summary, *crash.evidence]))
        if said and float(said[1]) * _UNITS[said[2]] <= float(said[3]) * _UNITS[said[4]]:
            summary = (
                f"the job asked for more than its share of a GPU, {size(node.share_bytes)} with "
                "its contexts"
            )
            return [finding(CODE, ERROR, summary, gpus=node.gpus, sites=crash.sites)]
    return []
