"""Which of a log's exceptions are a rank's own, and which of those ended it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from muster_analysis.diagnose.logs import Exit, Log
from muster_analysis.diagnose.seen import SURVIVED_LINES
from muster_analysis.diagnose.timeouts import CODE as TIMEOUT
from muster_analysis.findings import recognising
from muster_analysis.findings.ranking import Trace, trace_of
from muster_analysis.findings.tracebacks import Traceback

# A launcher's account of its ranks' end, or of its own.
_LAUNCHER = re.compile(
    r"[\w.]*(?:ChildFailedError|Process(?:Raised|Exited)Exception|SignalException"
    r"|KeyboardInterrupt)|subprocess\.CalledProcessError.*(?:torchrun|python|deepspeed)"
)
_OUTERMOST = {"<module>", "_run_module_as_main", "_bootstrap", "_wrap"}
_RUNNING_ON = ("RuntimeError", "ImportError", "OSError", "torch.", "_pickle.", "ray.")


class Raised(NamedTuple):
    log: Log
    traceback: Traceback

    @property
    def trace(self) -> Trace:
        return trace_of(self.traceback.message, codes=())


def whole_message(traceback: Traceback) -> str:
    """torch's own errors run on over several lines. What follows any other is no part of it."""
    runs_on = traceback.message.startswith(_RUNNING_ON)
    return "\n".join([traceback.message, *(traceback.sequel if runs_on else ())])


def codes_of(traceback: Traceback) -> set[str]:
    return set(recognising.recognise(whole_message(traceback), "\n".join(traceback.lines)))


def own_exceptions(log: Log) -> Iterator[Raised]:
    """The last exception of each chain that neither the table nor another rank accounts for."""
    accounted: set[int] = set()
    own: dict[int, Traceback] = {}
    for traceback in log.tracebacks:
        message = whole_message(traceback)
        secondhand = (
            id(traceback.context) in accounted
            or _LAUNCHER.match(traceback.message)
            or _lost_its_parent(traceback)
            or recognising.is_consequence(message)
        )
        if secondhand or codes_of(traceback):
            accounted.add(id(traceback))
        else:
            own[id(traceback)] = traceback
        if not secondhand:
            own.pop(id(traceback.context), None)
    return (Raised(log, traceback) for traceback in own.values())


def _lost_its_parent(traceback: Traceback) -> bool:
    """A spawned process reads its work from a pipe, which breaks off if the parent dies."""
    cut = traceback.message.startswith("EOFError") or "data was truncated" in traceback.message
    return cut and any("pickle.load(from_parent)" in line for line in traceback.lines)


def survived(raised: Raised) -> bool:
    log, traceback = raised
    start, rank = traceback.first.number, traceback.rank
    timeouts = log.failures.get(TIMEOUT, [])
    if rank is not None and any(seen.rank == rank and seen.line > start for seen in timeouts):
        return True
    endings = [*(exit.seen.line for exit in log.exits), *(seen.line for seen in timeouts)]
    end = min((line for line in endings if line > start), default=log.last_line)
    # Hundreds of ranks can print their tracebacks between the first and the end.
    reached = traceback.last_line
    for other in log.tracebacks:
        if start < other.first.number <= reached + SURVIVED_LINES:
            reached = max(reached, other.last_line)
    return end - reached > SURVIVED_LINES or (_was_caught(traceback) and log.trained_after(reached))


def _was_caught(traceback: Traceback) -> bool:
    """An exception that ends a process has come up through its outermost frame."""
    return bool(traceback.frames) and _OUTERMOST.isdisjoint(f.function for f in traceback.frames)


def rank_of(traceback: Traceback, exits: list[Exit]) -> int | None:
    """Old torch puts no rank before a traceback, but the banner may leave only one candidate."""
    failed = {exit.rank for exit in exits if exit.code > 0}
    return failed.pop() if traceback.rank is None and len(failed) == 1 else traceback.rank
