"""The shape of a row in the tables of findings."""

from dataclasses import dataclass
from enum import Enum


class Kind(Enum):
    HARDWARE = "Hardware"
    SETUP = "Set-up"
    CRASH = "Crashes"
    HANG = "Hangs"
    TRAINING = "Training"
    NOTICE = "Notices"


@dataclass(frozen=True)
class Code:
    kind: Kind
    meaning: str
    remedy: str


@dataclass(frozen=True)
class KnownFailure(Code):
    # Regular expressions for one message of a log; see lines.phrase for their rules.
    patterns: tuple[str, ...] = ()
    # Patterns that a healthy job can show too, so that they explain no failure.
    hints: tuple[str, ...] = ()
    # A death by this signal, with no message, most often means it.
    signal: int | None = None
    # Reported only when nothing else explains it.
    symptom: bool = False
    # The variables that a failed rehearsal tries against it, in this order.
    cures: tuple[str, ...] = ()
    # No variable mends it, so a failed rehearsal tries none.
    incurable: bool = False
