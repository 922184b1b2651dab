"""Saying what the watch cannot see, so that its silence is never taken for health."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from muster_analysis.findings import NOTE, WARNING, finding
from muster_analysis.watch import operations
from muster_analysis.watch.waits import pending
from muster_proto.contract_json import word
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text
from muster_proto.watch_pb2 import BlindSpot, RankObservation

_FIRST_RECORDER = {"nccl": (2, 5), "gloo": (2, 8)}
_BACKENDS = {"nccl": "NCCL", "gloo": "Gloo"}
_FROM_STACKS = "hangs are found from stacks at the hang timeout, and none is proven"
_UPGRADE = "Upgrade Muster, or use a torch that it was tested with."


def unwatched(observations: Sequence[RankObservation], *, ended: bool) -> list[Finding]:
    """A rank that never used torch is known only once it has `ended`."""
    hidden = [r.rank for r in observations if r.has_torch and not r.HasField("heartbeat")]
    plain = [r.rank for r in observations if not r.has_torch and not r.heartbeat.torch]
    spots = defaultdict(list)
    for rank in observations:
        for spot in _spots(rank):
            spots[spot.kind, text.printable(spot.detail), rank.heartbeat.torch].append(rank.rank)
    findings = [_explain(*spot, sorted(set(ranks))) for spot, ranks in spots.items()]
    if hidden:
        summary = f"{text.numbered('rank', hidden)} never checked in, so hangs there go unseen"
        findings.append(finding("rank-unwatched", WARNING, summary, ranks=hidden))
    if plain and ended:
        summary = f"{text.numbered('rank', plain)} never imported torch, so had nothing to watch"
        remedy = "Nothing, if that is intended."
        findings.append(
            finding("rank-unwatched", NOTE, summary, remedy=remedy, ranks=plain, subject="no torch")
        )
    return findings


def _spots(rank: RankObservation) -> Iterator[BlindSpot]:
    beat = rank.heartbeat
    yield from beat.blind_spots
    if beat.joined and not beat.recorder and not beat.blind_spots and beat.groups:
        # From the sentinel of an older Muster, in a job that a newer worker has adopted.
        yield BlindSpot(kind=BlindSpot.KIND_NO_RECORDER, detail="nccl" if beat.nccl else "gloo")
    for entry in filter(operations.is_unknown, pending(rank)):
        yield BlindSpot(kind=BlindSpot.KIND_UNKNOWN_OPERATION, detail=entry.op)


def _explain(kind: int, detail: str, torch: str, ranks: list[int]) -> Finding:
    severity, remedy = WARNING, _UPGRADE
    release = tuple(map(int, re.findall(r"\d{1,4}", torch)[:2]))
    backend = _BACKENDS.get(detail, detail)
    if kind == BlindSpot.KIND_NO_RECORDER and release < _FIRST_RECORDER.get(detail, ()):
        severity, remedy = NOTE, "Use torch 2.5 or newer with NCCL, or 2.8 or newer with Gloo."
        summary = f"torch {torch} has no flight recorder for {backend}, so {_FROM_STACKS}"
    elif kind == BlindSpot.KIND_NO_RECORDER:
        summary = f"{backend}'s flight recorder is missing from torch {torch} or switched off, so "
        summary += _FROM_STACKS
        remedy = f"Do not set TORCH_FR_BUFFER_SIZE=0 in the script. If it does not: {_UPGRADE}"
    elif kind == BlindSpot.KIND_UNREADABLE_RECORDER:
        summary = f"Muster cannot read the flight recorder of torch {torch} ({detail}), so "
        summary += _FROM_STACKS
    elif kind == BlindSpot.KIND_UNKNOWN_BACKEND:
        summary = f"Muster cannot see into the backend {detail}, so a hang in it is never killed"
        remedy = "Use the backend nccl or gloo, or set --time."
    elif kind == BlindSpot.KIND_RIVAL_WORLDS:
        summary = "several processes claim the same rank, so no hang is killed while they do"
        remedy = "Give each distributed program a job of its own, or set --time."
    elif kind == BlindSpot.KIND_OUTSIDERS:
        severity, remedy = NOTE, "Nothing, if that is intended, as with an inference server."
        summary = f"group {detail} reaches outside the job, so a wait in it counts as busy"
    elif kind == BlindSpot.KIND_UNKNOWN_OPERATION:
        severity, summary = NOTE, f"Muster does not know {detail}, so no hang in it is proven"
    else:
        summary = f"Muster cannot read the process groups of torch {torch} ({detail}), so no hang "
        summary += "is killed"
    return finding(
        "rank-unwatched",
        severity,
        summary,
        remedy=remedy,
        ranks=ranks,
        subject=f"{word(BlindSpot.Kind, kind)} {detail}".strip(),
    )
