"""A profile in words and rows, for the terminal and for the page."""

import statistics
from collections.abc import Iterator, Sequence

from muster_analysis.findings.frames import at_frame
from muster_analysis.report.contents import measured
from muster_proto.profile_pb2 import LineShare, Profile, RankProfile
from muster_proto.util import quantities, text

MEMORY_PARTS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer",
    "activations": "activations",
}
GPU_PARTS = {
    "compute_s": "compute",
    "communication_s": "communication",
    "copies_s": "copies",
    "idle_s": "idle",
}
# Of the step.
ALIKE_GPU_SHARE = 0.1
ALIKE_MEMORY = 0.05


def extent(profile: Profile) -> str:
    """Such as "120 steps of 20.8 ms on 2 ranks"."""
    ranks = text.counted(len(profile.ranks), "rank")
    if not profile.steps:
        return f"{quantities.seconds(profile.seconds)} on {ranks}, with no whole optimizer step"
    return f"{text.counted(profile.steps, 'step')} of {per_step(profile, 1)} on {ranks}"


def per_step(profile: Profile, share: float) -> str:
    """Of the whole time, for a job with no steps."""
    return quantities.seconds(share * profile.seconds / max(profile.steps, 1))


def remarks(profile: Profile, line: LineShare) -> str:
    """Where a line runs, if that is not on every rank's training thread."""
    some = len(line.ranks) < len(profile.ranks)
    where = ["loader"] * line.in_loader + ["in backward"] * line.in_backward
    return ", ".join([text.numbered("rank", line.ranks)] * some + where)


def differences(profile: Profile) -> Iterator[str]:
    for one in profile.differences:
        verb = "spends" if len(one.ranks) == 1 else "spend"
        amount, where = per_step(profile, one.extra_share), at_frame(one.at).removeprefix(" at ")
        yield f"{text.numbered('rank', one.ranks)} {verb} {amount} more in {where}"
    if waiting := [rank for rank in profile.ranks if rank.peers_share >= 0.1]:
        amount = per_step(profile, statistics.mean(rank.peers_share for rank in waiting))
        who = text.numbered("rank", (rank.rank for rank in waiting))
        yield f"{who} wait{'s' * (len(waiting) == 1)} {amount} for other ranks"


def operator_rows(profile: Profile, *, on_gpu: bool) -> list[list[str]]:
    """With a heading."""
    rows = [
        [one.name, quantities.percent(one.share), quantities.number(one.calls_per_step)]
        for one in profile.operators
        if one.on_gpu == on_gpu
    ]
    return [["Kernels" if on_gpu else "Operators", "share", "calls a step"], *rows] if rows else []


def gpu_rows(profile: Profile) -> list[list[str]]:
    """The same. Ranks that are alike share a row."""
    ranks = [rank for rank in profile.ranks if rank.HasField("gpu")]
    figures = [[getattr(rank.gpu, part) for part in GPU_PARTS] for rank in ranks]
    step_s = profile.seconds / max(profile.steps, 1)
    rows = [
        [who, *map(quantities.seconds, row)]
        for who, row in _alike(ranks, figures, ALIKE_GPU_SHARE * step_s)
    ]
    return [["GPU", *GPU_PARTS.values()], *rows] if rows else []


def memory_rows(profile: Profile) -> list[list[str]]:
    """The same. Only a GPU's peak is known."""
    ranks = [rank for rank in profile.ranks if rank.memory.ByteSize()]
    peaked = any(rank.memory.HasField("peak") for rank in ranks)
    figures = []
    for rank in ranks:
        parts = [measured(rank.memory, part) for part in MEMORY_PARTS]
        known, peak = sum(filter(None, parts)), measured(rank.memory, "peak")
        figures.append([*parts, peak and max(peak - known, 0), peak] if peaked else [*parts, known])
    most = max((row[-1] or 0 for row in figures), default=0)
    rows = [
        [who, *map(quantities.size, row)]
        for who, row in _alike(ranks, figures, ALIKE_MEMORY * most)
    ]
    totals = ["other", "peak"] if peaked else ["together"]
    return [["Memory", *MEMORY_PARTS.values(), *totals], *rows] if rows else []


def _alike(
    ranks: Sequence[RankProfile], figures: Sequence[Sequence[float | None]], within: float
) -> list[tuple[str, Sequence[float | None]]]:
    groups: list[tuple[list[int], Sequence[float | None]]] = []
    for rank, row in zip(ranks, figures, strict=True):
        for members, first in groups:
            if all(abs((a or 0) - (b or 0)) <= within for a, b in zip(row, first, strict=True)):
                members.append(rank.rank)
                break
        else:
            groups.append(([rank.rank], row))
    return [(text.numbered("rank", members), first) for members, first in groups]
