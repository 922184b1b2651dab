"""The parts of a training's wall clock, in words and in sums."""

from muster_analysis.findings.frames import at_frame
from muster_analysis.report.view import View
from muster_proto.audit_pb2 import Spent, Training
from muster_proto.finding_pb2 import Frame
from muster_proto.util.quantities import percent

PAUSES = {
    "evaluation": "evaluation",
    "saving": "saving",
    "compiling": "compiling",
    "peers": "waiting for a paused peer",
    "other": "other pauses",
}
KINDS = {
    "start-up": "start-up",
    "steps": "steps",
    **PAUSES,
    "ending": "after the last step",
    "launcher": "launcher",
}
# Pauses that take this share of the training are told beside its rate.
NOTABLE = 0.1


def name_of(part: Spent, view: View) -> str:
    """Such as "saving at train.py:41"."""
    line = f" at {view.short_path(part.file)}:{part.line}" if part.file else ""
    return KINDS.get(part.kind, part.kind) + line


def shares(training: Training) -> list[tuple[Spent, float]]:
    whole_s = sum(part.seconds for part in training.wall_clock if part.seconds > 0)
    return [(part, part.seconds / whole_s) for part in training.wall_clock if part.seconds > 0]


def seconds_in(training: Training, kind: str) -> float:
    return sum(part.seconds for part in training.wall_clock if part.kind == kind)


def pauses_in_words(training: Training) -> str:
    """Such as "90% of the time in pauses, chiefly saving at train.py:41", if they are notable."""
    pauses = [part for part in training.wall_clock if part.kind in PAUSES and part.seconds > 0]
    paused_s = sum(part.seconds for part in pauses)
    if not pauses or (share := paused_s / (paused_s + _steps_s(training))) < NOTABLE:
        return ""
    longest = max(pauses, key=lambda part: part.seconds)
    what = "" if longest.kind == "other" else f" {PAUSES[longest.kind]}"
    what += at_frame(Frame(file=longest.file, line=longest.line))
    return f"{percent(share)} of the time in pauses" + (f", chiefly{what}" if what else "")


def _steps_s(training: Training) -> float:
    return max(seconds_in(training, "steps"), 0)
