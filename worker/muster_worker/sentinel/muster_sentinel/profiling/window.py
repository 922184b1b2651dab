"""For how long a rank is sampled. Ranks step together, so each comes to the same answer alone."""

from __future__ import annotations

from typing import Sequence

USUAL_US, FEWEST_STEPS = 2_500_000, 10
# For a job that has taken no step, and for one that has, but takes no more.
STEPLESS_US, SILENT_US = 3_000_000, 10_000_000
LONGEST_US = 15_000_000
# With a number of steps that was asked for.
ASKED_SILENT_US, ASKED_LONGEST_US = 120_000_000, 300_000_000
# A step is a pause if it is this many times the usual one, and this much of the whole.
PAUSE_FACTOR, PAUSE_SHARE = 5, 0.15
MAX_STEPS = 10_000


def has_enough(steps_us: Sequence[int], asked: int) -> bool:
    """At the end of a step."""
    steps, elapsed = len(steps_us) - 1, steps_us[-1] - steps_us[0]
    if asked:
        return steps >= asked or elapsed >= ASKED_LONGEST_US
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
