"""The output of nccl-tests. Its closing verdict and NCCL's own errors are known failures."""

import re
from collections.abc import Iterator

from muster_analysis.diagnose.seen import Seen
from muster_analysis.findings import ERROR, WARNING, finding, recognising
from muster_analysis.findings.lines import Text
from muster_proto.finding_pb2 import Finding

TOOL = "nccl-tests"

_BANNER = re.compile(r"nThread \d+ nGpus \d+|algbw\s+busbw|Avg bus bandwidth")
_UNITS = re.compile(r"\(B\)\s+\(elements\)")
_RESULT = re.compile(r"\s*\d+\s+\d+\s+\w+\s.*\d\.\d")
# After the size, count, type, operation and root: time, two bandwidths and #wrong, twice over.
_COUNTS = re.compile(r"\s*\d+\s+\d+\s+\w+\s+\w+\s+-?\d+" + r"(?:\s+[\d.]+){3}\s+(\S+)" * 2)
_ENDED = re.compile(r"failure|NCCL WARN|Avg bus bandwidth")


def is_test(passage: Text) -> bool:
    return bool(_BANNER.search(passage.plain))


def findings(passage: Text, file: str) -> Iterator[Finding]:
    if "#wrong" in passage.plain and "Out of bounds values" not in passage.plain:
        yield from _wrong_results(passage, file)
    heading = None
    for line in passage.lines:
        if _UNITS.search(line.body):
            heading = line
        elif _RESULT.match(line.body) or _ENDED.search(line.body):
            heading = None
    if heading:
        yield finding(
            "collective-stalled",
            WARNING,
            "the output of nccl-tests ends at its heading, so its first collective hangs",
            remedy="On one machine this is usually broken P2P: try NCCL_P2P_DISABLE=1, and run "
            "`muster doctor`. Across nodes, try NCCL_IB_DISABLE=1 and NCCL_SOCKET_IFNAME.",
            evidence=[str(Seen.of(file, heading))],
        )


def _wrong_results(passage: Text, file: str) -> Iterator[Finding]:
    """For a paste that ends before the verdict."""
    for line in passage.lines:
        row = _COUNTS.match(line.body)
        if row and any(re.match(r"[1-9]", count) for count in row.groups()):
            summary, remedy = recognising.words_for("p2p-corrupt", ["Out of bounds"])
            evidence = [str(Seen.of(file, line))]
            yield finding("p2p-corrupt", ERROR, summary, remedy=remedy, evidence=evidence)
            return
