"""The shape of a row in the tables of findings."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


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


class Variant(NamedTuple):
    """Better words for a failure, where a line that shows it also matches `pattern`."""

    pattern: str
    meaning: str
    remedy: str = ""


class Raised(NamedTuple):
    """An exception that means a failure only under certain code. Both are plain expressions."""

    message: str
    under: str


class UsualCause(NamedTuple):
    """Advice for a crash whose message matches `pattern`, where no known failure shows."""

    pattern: str
    remedy: str
    # The finding for a saved line that comes with no traceback and no exit.
    code: str = "rank-crashed"


@dataclass(frozen=True)
class KnownFailure(Code):
    # Regular expressions for one message of a log; see lines.phrase for their rules.
    patterns: tuple[str, ...] = ()
    raised: tuple[Raised, ...] = ()
    # Patterns that count only where nothing else shows, not even a symptom.
    fallbacks: tuple[str, ...] = ()
    # A line that matches this too is about something else.
    unless: str = ""
    # The first that matches is used.
    variants: tuple[Variant, ...] = ()
    # The codes that bring this one about, so that it is left out beside them.
    follows: tuple[str, ...] = ()
    # Jobs often carry on after it.
    survivable: bool = False
    # Those who print it are victims. A pattern's group `blamed` may name the ranks at fault.
    from_victims: bool = False
    # Patterns that a healthy job can show too, so that they explain no failure.
    hints: tuple[str, ...] = ()
    # What to warn of where only a hint shows. Without it, a hint is a note.
    warning: str = ""
    # A death by this signal, with no message, most often means it.
    signal: int | None = None
    # Reported only when nothing else explains it.
    symptom: bool = False
    # The variables that a failed rehearsal tries against it, in this order.
    cures: tuple[str, ...] = ()
    # No variable mends it, so a failed rehearsal tries none.
    incurable: bool = False
