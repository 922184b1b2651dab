"""Making a profile of what the ranks recorded."""

import collections
from collections.abc import Iterable, Sequence

from muster_analysis.profiling import blame, flame, lines, operators
from muster_analysis.profiling.findings import Judge
from muster_analysis.profiling.recordings import Recording, words
from muster_proto.profile_pb2 import Profile, RankProfile, RankRecording, SampledStack
from muster_proto.util import text

MAX_OMISSIONS = 12


class NothingRecorded(Exception):
    """The message says why."""


class StoodStill(Exception):
    """No rank did anything while it was sampled."""


def summarise(
    raws: Sequence[RankRecording], omissions: Sequence[str], now: float, *, exact: bool = False
) -> Profile:
    """With `exact`, every sampled step counts."""
    recordings = [Recording(raw) for raw in sorted(raws, key=lambda r: r.rank) if not raw.declined]
    disturbed_at = min((one.sampled_until for one in recordings), default=0)
    for one in recordings:
        one.choose_span(disturbed_at, exact=exact)
    recordings = [one for one in recordings if any(one.in_span(one.training)) and one.length]
    left_out = [*omissions, *_left_out(raws, {one.rank for one in recordings})][:MAX_OMISSIONS]
    if not recordings:
        raise NothingRecorded("; ".join(left_out) or "no rank has started yet")
    if all(map(_stands_still, recordings)):
        seconds = text.duration(min(one.length for one in recordings) / 1e6)
        raise StoodStill(f"no rank moved for {seconds}")
    blames = blame.assign(recordings)
    own = {one.recording.rank: lines.lines_of(one) for one in blames}
    differences = lines.differences(own)
    usual = sorted(recordings, key=lambda one: (one.step_count, one.length))[len(recordings) // 2]
    return Profile(
        taken_at=now,
        steps=usual.step_count,
        seconds=usual.length / 1e6,
        lines=lines.by_rank(own),
        overall=lines.overall(own),
        findings=Judge(blames, differences).findings(),
        ranks=map(_of_rank, blames),
        differences=differences,
        operators=operators.costliest(recordings),
        flame=flame.boxes(blames),
        omissions=left_out,
    )


def _of_rank(one: blame.Blame) -> RankProfile:
    recording = one.recording
    return RankProfile(
        rank=recording.rank,
        steps=recording.step_count,
        seconds=recording.length / 1e6,
        data_share=one.data_share,
        peers_share=one.peers_share,
        gpu=operators.gpu_time(recording),
        memory=recording.raw.memory,
    )


def _stands_still(recording: Recording) -> bool:
    """A wait for peers or for a loader wakes now and then, so there the stacks have to tell."""
    if recording.steps:
        return False
    stacks = {sample.stack.places for sample in recording.training}
    waits = {sample.stack.wait for sample in recording.training}
    blocked = len(stacks) == 1 and waits <= {SampledStack.WAIT_PEERS, SampledStack.WAIT_LOADER}
    feeding = any(len({sample.stack for sample in samples}) > 1 for samples in recording.loaders)
    return (recording.raw.stood_still or blocked) and not feeding


def _left_out(raws: Sequence[RankRecording], profiled: set[int]) -> Iterable[str]:
    ranks: dict[tuple[bool, str], list[int]] = collections.defaultdict(list)
    for raw in raws:
        if raw.rank in profiled:
            for omission in raw.omissions[:MAX_OMISSIONS]:
                ranks[True, words(omission, 300)].append(raw.rank)
        else:
            ranks[False, words(raw.declined, 300) or "nothing was recorded"].append(raw.rank)
    for (partly, why), some in sorted(ranks.items()):
        who = text.numbered("rank", some)
        if not partly:
            yield f"{who}: {why}"
        else:
            yield why if len(some) == len(profiled) else f"{why} ({who})"
