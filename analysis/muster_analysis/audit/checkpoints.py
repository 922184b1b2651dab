"""Ranks that write one file at once."""

import collections
import itertools
from collections.abc import Iterator

from muster_analysis.audit.measured import Measured
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_proto.finding_pb2 import Finding, Site
from muster_proto.measures_pb2 import Save
from muster_proto.util import text

MAX_SAVES = 32


def races(job: Measured) -> Iterator[Finding]:
    # On two nodes, one path may be two files.
    writers: dict[tuple[int, str, int], list[tuple[int, Save]]] = collections.defaultdict(list)
    for number, rank in job.ranks.items():
        for save in rank.saves[:MAX_SAVES]:
            writers[job.node_of[number], save.path, save.step].append((number, save))
    racing: dict[int, Save] = {}
    overlap = False
    for saves in writers.values():
        saves.sort(key=lambda item: item[1].began_at)
        for (a, one), (b, other) in itertools.pairwise(saves):
            at_once = other.began_at < one.ended_at
            # Ranks that take turns have a collective between them, or a lock.
            unordered = one.sequence == other.sequence > 0 and not (one.locked and other.locked)
            if a != b and (at_once or unordered):
                racing, overlap = {a: one, b: other} | racing, overlap or at_once
    if not racing:
        return
    ranks = sorted(racing)
    first = racing[ranks[0]]
    yield finding(
        "checkpoint-race",
        WARNING,
        f"{text.numbered('rank', ranks)} each write {first.path[-400:]} with "
        f"{first.function[:60] or 'torch.save'}{at_frame(first.at)}, so it holds whichever "
        "came last, or ends up cut short or mixed",
        ranks=ranks,
        sites=[
            Site(rank=n, file=at.file, line=at.line) for n in ranks if (at := racing[n].at).file
        ],
        evidence=[
            f"first after step {first.step:,}",
            "their writes overlapped" if overlap else "no barrier or lock keeps their writes apart",
        ],
    )
