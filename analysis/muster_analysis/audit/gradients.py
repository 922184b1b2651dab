"""Steps that teach the model nothing: bad losses, skipped steps, and discarded gradients."""

from collections.abc import Iterator

from muster_analysis.audit.measured import Measured, discarding, replicas_of
from muster_analysis.findings import WARNING, finding
from muster_analysis.findings.frames import at_frame
from muster_proto.finding_pb2 import Finding
from muster_proto.measures_pb2 import BadLosses, RankMeasures, Skips
from muster_proto.util import text

# A script may drop a bad batch and go on, and a batch with no label has a NaN loss but no gradient.
LASTING_LOSSES, LASTING_WITH_GAPS = 10, 100
# At the end of a job, so many are enough.
LAST_LOSSES = 3
# A GPU's losses reach the host a little after their steps.
LAG_STEPS = 2
# For a rank that has not reported since the first bad loss, and may have had an earlier one.
PATIENCE_S = 60.0

# GradScaler skips while it looks for a scale, by halving, and a rare model needs one below 1.
LEAST_SKIPS, ENDLESS_SKIPS = 20, 64
HOPELESS_SCALE = 2.0**-14


def findings(job: Measured) -> Iterator[Finding]:
    yield from _not_finite(job)
    yield from _skipped(job)
    yield from _discarded(job)


def first_bad_losses(job: Measured) -> dict[int, BadLosses]:
    """Of the ranks whose loss went bad first, if that has lasted. They poison the others."""
    spells = {n: rank.bad_losses for n, rank in job.ranks.items() if rank.bad_losses.count > 0}
    lasting = [spell for spell in spells.values() if _lasts(spell, job.ended)]
    if not lasting:
        return {}
    # A rank that has since had a finite loss was not poisoned by its bad one.
    spells = {n: spell for n, spell in spells.items() if spell.goes_on or spell in lasting}
    first = min((spell.step, spell.backward) for spell in spells.values())
    peers = {peer for number in spells for peer in replicas_of(job.ranks[number])}
    heard = all(
        peer in spells or (peer in job.ranks and _tried(job.ranks[peer]) >= first[0] + LAG_STEPS)
        for peer in peers
    )
    if not (heard or job.ended or any(spell.age_s >= PATIENCE_S for spell in lasting)):
        return {}
    return {n: spell for n, spell in spells.items() if (spell.step, spell.backward) == first}


def _lasts(spell: BadLosses, ended: bool) -> bool:
    if spell.in_a_row >= LASTING_LOSSES or spell.count >= LASTING_WITH_GAPS:
        return True
    unbroken = spell.goes_on and spell.in_a_row == spell.count
    return ended and unbroken and spell.count >= LAST_LOSSES and spell.last_step > spell.step


def _tried(rank: RankMeasures) -> int:
    return rank.steps + rank.skips.count


def _not_finite(job: Measured) -> Iterator[Finding]:
    if not (first := first_bad_losses(job)):
        return
    number, spell = next(iter(first.items()))
    value = "NaN" if spell.value == "nan" else "infinite"
    summary = f"the loss turned {value} at step {spell.step:,} on {text.numbered('rank', first)}"
    seen = {}
    if spell.HasField("inputs_finite"):
        seen["the model's input"] = spell.inputs_finite
    if spell.HasField("batch_finite"):
        seen["the loader's latest batch"] = spell.batch_finite
    remedy = ""
    if bad := [what for what, finite in seen.items() if not finite]:
        summary += f", where {bad[0]} already held values that are not finite"
        remedy = (
            "Find that sample, and mend or drop it. Check what normalises or augments the data "
            "for a division by zero. Resume from a checkpoint before that step."
        )
    elif seen:
        summary += f", although {next(iter(seen))} was finite"
    evidence = [] if seen else ["that batch could not be looked at"]
    before = [
        p for p in job.ranks[number].loss.points if p.step < spell.step and p.HasField("loss")
    ]
    if before:
        evidence.append(
            f"rank {number}'s loss was {before[-1].loss:.4g} at step {before[-1].step:,}"
        )
    if not bad and spell.step > 1 and len(first) == len(replicas_of(job.ranks[number])) > 1:
        evidence.append(
            f"every rank's turned at once, which points to the gradients of step {spell.step - 1:,}"
        )
    if later := [n for n, rank in job.ranks.items() if rank.bad_losses.count and n not in first]:
        step = min(job.ranks[n].bad_losses.step for n in later)
        evidence.append(f"{text.numbered('rank', later)} followed from step {step:,}")
    yield finding(
        "loss-not-finite",
        WARNING,
        summary,
        remedy=remedy,
        ranks=list(first),
        sites=job.sites(first, lambda rank: rank.bad_losses.at),
        evidence=evidence,
    )


def _is_stuck(skips: Skips, ended: bool) -> bool:
    collapsed = skips.scale < HOPELESS_SCALE or (ended and skips.goes_on and skips.scale < 1)
    return skips.in_a_row >= ENDLESS_SKIPS or (skips.count >= LEAST_SKIPS and collapsed)


def _skipped(job: Measured) -> Iterator[Finding]:
    stuck = {n: rank.skips for n, rank in job.ranks.items() if _is_stuck(rank.skips, job.ended)}
    if not stuck:
        return
    skips = next(iter(stuck.values()))
    which = f"{skips.count:,} steps"
    if skips.in_a_row >= LEAST_SKIPS:
        which = f"{skips.in_a_row:,} steps in a row from step {skips.first_step:,}"
    yield finding(
        "steps-skipped",
        WARNING,
        f"GradScaler has skipped {which}, since their gradients were not finite, and its scale is "
        f"down to {skips.scale:.3g}",
        ranks=list(stuck),
        sites=job.sites(stuck, lambda rank: rank.skips.at),
    )


def _discarded(job: Measured) -> Iterator[Finding]:
    losing = {number: rank.discards for number, rank in job.ranks.items() if discarding(rank)}
    if not losing:
        return
    one = next(iter(losing.values()))
    what = (
        f"of {one.lost} of the {one.backwards} batches in each step, so they are never trained on"
    )
    if one.lost >= one.backwards:
        what = "between the backward pass and the step, so the model learns nothing"
    yield finding(
        "gradients-discarded",
        WARNING,
        f"the call of zero_grad{at_frame(one.at)} clears the gradients {what}",
        ranks=list(losing),
        sites=job.sites(losing, lambda rank: rank.discards.at),
        evidence=[f"in {one.steps} of the last {one.of_steps} steps that were looked at"],
    )
