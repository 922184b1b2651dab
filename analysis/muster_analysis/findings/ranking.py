"""Which of a failure's many traces tells the most: for live crashes, rehearsals and saved logs."""

import enum
import re
from collections.abc import Collection

from muster_analysis.findings import recognising
from muster_analysis.findings.known_failures import KNOWN_FAILURES

_VAGUE = re.compile(
    r"NCCL|nccl|CUDA|cuDNN|CUBLAS|[Gg]loo|Dist[A-Za-z]*Error|Rendezvous|DataLoader worker \(pid"
    r"|Socket Timeout|_queue\.Empty|BrokenPipeError|EOFError|Pin memory thread exited"
    r"|TrainingFailedError|RayActorError|ActorDiedError|WorkerCrashedError"
)


class Trace(enum.IntEnum):
    """The most telling comes first."""

    # A row of the table. Among several, the table's order decides.
    KNOWN_CAUSE = enum.auto()
    # A process's own exception, exit code or signal.
    OWN_ERROR = enum.auto()
    # A row that is only a symptom: a wait that ran out.
    TIMEOUT = enum.auto()
    # An error that names no reason, in which any fault below Python ends.
    VAGUE_ERROR = enum.auto()
    # A lost connection, which only says that another process failed first.
    CONSEQUENCE = enum.auto()


def trace_of(message: str, codes: Collection[str] | None = None) -> Trace:
    """`codes` are the known failures that go with the message, if they have been looked for."""
    if codes := recognising.recognise(message) if codes is None else codes:
        only_symptoms = all(KNOWN_FAILURES[code].symptom for code in codes)
        return Trace.TIMEOUT if only_symptoms else Trace.KNOWN_CAUSE
    if recognising.is_consequence(message):
        return Trace.CONSEQUENCE
    return Trace.VAGUE_ERROR if _VAGUE.search(message) else Trace.OWN_ERROR
