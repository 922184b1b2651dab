"""Whom PyTorch's own timeouts point to: the ranks that logged none."""

import signal
from collections.abc import Sequence

from muster_analysis.diagnose.logs import Log
from muster_analysis.diagnose.seen import Seen
from muster_analysis.findings import ERROR, finding
from muster_proto.finding_pb2 import Finding
from muster_proto.util import text

CODE = "watchdog-timeout"
# Where this many ranks in a row log nothing at all, it is their node's log that is missing.
USUAL_NODE = 8


def timeout_finding(logs: Sequence[Log]) -> Finding:
    timeouts = [seen for log in logs for seen in log.failures.get(CODE, ())]
    waiting = {seen.rank for seen in timeouts if seen.rank is not None}
    suspects, elsewhere = _silent_ranks(logs, waiting)
    places = _collectives(logs)

    summary = f"{text.numbered('rank', waiting) if waiting else 'a rank'} timed out in "
    summary += next(iter(places)) if len(places) == 1 else "a collective"
    evidence = [str(timeouts[0])]
    if len(places) > 1:
        evidence += [f"{text.numbered('rank', ranks)}: {place}" for place, ranks in places.items()]
    if elsewhere:
        evidence.append(f"These files say too little of {text.numbered('rank', elsewhere)}.")

    if suspects:
        summary += f", and {text.numbered('rank', suspects)} logged no timeout"
        remedy = f"The timeout is a symptom: find what {text.numbered('rank', suspects)} did."
        remedy += " If it was still at work, give init_process_group a longer timeout."
    elif elsewhere or len(waiting) < 2:
        remedy = "The timeout is a symptom: add the other ranks' logs, and see which logs none."
    elif len(places) > 1:
        summary += ", and not all in the same one"
        remedy = "Make every rank call the same collectives in the same order."
    else:
        remedy = (
            "If the job had more ranks, those are the suspects. If not, all arrived: check that "
            "they pass the same shapes, and test the links with `muster doctor`."
        )
    numbers = [n for log in logs for n, _ in log.collectives.values() if n is not None]
    if numbers and min(numbers) <= 2:
        remedy += (
            " This early in a job, it is usually broken P2P (run `muster doctor`, or try "
            "NCCL_P2P_DISABLE=1), or rank 0 still preparing data."
        )
    else:
        remedy += " Under `muster run`, the report shows where each rank stands."
    return finding(CODE, ERROR, summary, remedy=remedy, ranks=sorted(suspects), evidence=evidence)


def _silent_ranks(logs: Sequence[Log], waiting: set[int]) -> tuple[set[int], set[int]]:
    """The suspects, and the ranks whose timeout may only be missing from these files."""
    if not waiting:
        return set(), set()
    heard = {rank for log in logs for rank in log.ranks}
    world = range(max(max(heard) + 1, *(log.world_size for log in logs)))
    lowest = min((log.first_rank or 0 for log in logs if log.ranks), default=0)
    nodes = {rank // USUAL_NODE for rank in heard}
    elsewhere = {rank for rank in world if rank < lowest or rank // USUAL_NODE not in nodes} - heard
    # The watchdog aborts its own rank, so an aborted rank had waited too.
    aborted = {exit.rank for log in logs for exit in log.exits if exit.code == -signal.SIGABRT}
    aborted.update(*(log.gave_up for log in logs))
    silent = {rank for rank in world if rank not in aborted} - waiting - elsewhere
    if _silence_tells(logs, len(waiting), silent, heard, len(world) - len(elsewhere)):
        return silent, elsewhere
    return set(), elsewhere | silent


def _silence_tells(
    logs: Sequence[Log], waiting: int, silent: set[int], heard: set[int], shown: int
) -> bool:
    """Only beside a majority that speaks, in logs that would have shown the silent ranks' timeouts.

    An excerpt leaves ranks out, and a launcher ends the rest as soon as the first has timed out.
    """
    stated = any(log.world_size for log in logs)
    ended = any(log.exits for log in logs)
    # The launcher names each process that it ends, also those above the highest rank that spoke.
    launched = sum(len(log.closed | {exit.pid for exit in log.exits if exit.pid}) for log in logs)
    quiet = len(silent) + (0 if stated else max(launched - shown, 0))
    if quiet == waiting:
        return stated or launched == shown or (ended and silent <= heard)
    return quiet < waiting and (stated or ended or silent <= heard)


def _collectives(logs: Sequence[Log]) -> dict[str, set[int]]:
    """The ranks whose first timeout was in each collective."""
    first: dict[int | None, str] = {}
    for log in logs:
        for seen in log.failures.get(CODE, ()):
            if name := _collective(log, seen):
                first.setdefault(seen.rank, name)
    places: dict[str, set[int]] = {}
    for rank, name in first.items():
        if rank is not None or len(first) == 1:
            places.setdefault(name, set()).update(() if rank is None else [rank])
    return places


def _collective(log: Log, seen: Seen) -> str:
    # In a wrapped message, the details can begin on the next line.
    number, name = log.collectives.get(seen.line) or log.collectives.get(seen.line + 1, (None, ""))
    return name if number is None else f"collective {number} ({name})"
