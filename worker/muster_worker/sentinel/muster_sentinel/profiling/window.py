"""For how long a rank is sampled. Ranks step together, so each comes to the same answer alone."""

from __future__ import annotations

from typing import NamedTuple, Sequence

USUAL_US, FEWEST_STEPS = 2_500_000, 10
# For a job that has taken no step, and for one that has, but takes no more.
STEPLESS_US, SILENT_US = 3_000_000, 10_000_000
LONGEST_US = 15_000_000
# With a number of steps that was asked for.
ASKED_SILENT_US, ASKED_LONGEST_US = 120_000_000, 300_000_000
# A step is a pause if it is this many times the usual one, and this much of the whole.
PAUSE_FACTOR, PAUSE_SHARE = 5, 0.15
MAX_STEPS = 10_000
# Between the pauses that the audit has seen.
LONGEST_PERIOD_US = 20_000_000


class Period(NamedTuple):
    """From one checkpoint, evaluation or the like to the next."""

    steps: int
    lasts_us: int
    pause_us: int


def period_of(pauses: Sequence[tuple[int, float, float]]) -> Period | None:
    """From the audit's latest pauses, if they are regular and matter."""
    if len(pauses) < 2:
        return None
    gaps = {earlier[0] - later[0] for earlier, later in zip(pauses, pauses[1:])}
    (before, began_at, first_s), (since, ended_at, second_s) = pauses[-2:]
    period = Period(before - since, int((ended_at - began_at) * 1e6), int(second_s * 1e6))
    alike = len(gaps) == 1 and first_s / 2 <= second_s <= 2 * first_s
    matters = period.pause_us >= PAUSE_SHARE * period.lasts_us
    return period if alike and matters and since <= period.steps else None


def has_enough(steps_us: Sequence[int], asked: int, period: Period | None = None) -> bool:
    """At the end of a step."""
    steps, elapsed = len(steps_us) - 1, steps_us[-1] - steps_us[0]
    if asked:
        return steps >= asked or elapsed >= ASKED_LONGEST_US
    if period and period.lasts_us <= LONGEST_PERIOD_US and elapsed < 2 * LONGEST_PERIOD_US:
        whole = steps > 0 and steps % period.steps == 0
        return whole and elapsed + period.lasts_us / 2 >= USUAL_US
    if elapsed >= LONGEST_US or steps >= MAX_STEPS:
        return True
    if elapsed < USUAL_US or steps < FEWEST_STEPS:
        return False
    was_due = steps > FEWEST_STEPS and steps_us[-2] - steps_us[0] >= USUAL_US
    if was_due and steps_us[-1] - steps_us[-2] < PAUSE_SHARE * USUAL_US / 2:
        return False  # the answer is as it was, and working it out would slow the step
    # One checkpoint or evaluation does not tell how often there is one. The next does.
    lengths = sorted(end - began for began, end in zip(steps_us, steps_us[1:]))
    least = max(PAUSE_FACTOR * lengths[steps // 2], PAUSE_SHARE * USUAL_US)
    return lengths[-1] < least or lengths[-2] >= lengths[-1] / 2


def patience_us(has_stepped: bool, asked: int) -> int:
    """For the next step."""
    return STEPLESS_US if not has_stepped else ASKED_SILENT_US if asked else SILENT_US
