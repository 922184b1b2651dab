"""Why a job failed, from all of its logs together.

One failure leaves many traces, and only the most telling is reported; see findings/ranking.py.
"""

import signal
from collections.abc import Iterator, Sequence

from muster_analysis.diagnose import members, unexplained
from muster_analysis.diagnose.exceptions import (
    Raised,
    own_exceptions,
    rank_of,
    survived,
    whole_message,
)
from muster_analysis.diagnose.known_causes import known_causes, known_failure
from muster_analysis.diagnose.logs import Exit, Log
from muster_analysis.diagnose.seen import Seen, known_ranks, quoted, who
from muster_analysis.diagnose.timeouts import CODE as TIMEOUT
from muster_analysis.diagnose.timeouts import timeout_finding
from muster_analysis.findings import ERROR, NOTE, WARNING, finding, frames, recognising
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.lines import MAX_QUOTE
from muster_analysis.findings.ranking import Trace
from muster_analysis.findings.xids import MEANINGS, MILD_XIDS
from muster_proto.finding_pb2 import Finding, Severity
from muster_proto.util import text

# An exception this soon after a scheduler's signal comes of that signal.
STOPPING_LINES = 20

_SENDS_SIGKILL = ("host-oom", "launcher-hangup", "preempted", "node-lost")
_SIGNAL_REMEDIES = {
    signal.SIGKILL: "SIGKILL often means that host memory ran out, but only the kernel's record "
    "proves it: add the output of dmesg on that node.",
    signal.SIGSEGV: "Native code crashed. PYTHONFAULTHANDLER=1 prints the Python stack next time.",
    signal.SIGABRT: "Native code gave up. Its reason is usually the last thing the rank printed.",
}


def explain(logs: Sequence[Log]) -> list[Finding]:
    exits = _first_exits(logs)
    own = [raised for log in logs for raised in own_exceptions(log)]
    fatal = [raised for raised in own if not survived(raised)]
    causes = list(known_causes(logs, exits, fatal))
    timed_out = any(KNOWN_FAILURES[code].symptom for log in logs for code in log.failures)
    known = any(cause.severity == ERROR for cause in causes)

    explained = timed_out or known
    if crashes := [r for r in fatal if not (explained and _is_aftermath(r))]:
        crash = _crash(crashes, exits)
        causes.insert(0 if _precedes_known_failures(crashes[0]) else len(causes), crash)
    causes += _signalled(logs, exits, causes)

    if not any(cause.severity == ERROR for cause in causes):
        causes += _symptoms(logs, exits, own)
    if not known and (warnings := _unexplained_warnings(logs, fatal)):
        causes.append(unexplained.nccl_warning(warnings))
        # NCCL's own words are better than a guess at what its error usually means.
        if crashes and all(raised.trace is Trace.VAGUE_ERROR for raised in crashes):
            crash.remedy = causes[-1].remedy
    if not any(cause.severity == ERROR for cause in causes):
        first = unexplained.first_error([log.unknown for log in logs])
        # A traceback that was cut short or survived has been reported as that.
        if first and not any(cause.code == "rank-crashed" for cause in causes):
            causes.append(first)
    return [*causes, *_asides(logs, causes)]


def _unexplained_warnings(logs: Sequence[Log], fatal: list[Raised]) -> list[Seen]:
    """NCCL's, but for those that it prints once a rank has raised an error of its own."""
    warnings = []
    for log in logs:
        own = [r for r in fatal if r.log is log and r.trace is Trace.OWN_ERROR]
        end = min((raised.traceback.first.number for raised in own), default=log.last_line)
        warnings += [seen for seen in log.unknown.warnings if seen.line <= end]
    return warnings


def _first_exits(logs: Sequence[Log]) -> list[Exit]:
    """The ranks that ended by themselves, and not because the launcher was clearing up."""
    first = []
    for log in logs:
        exits = [exit for exit in log.exits if exit.pid not in log.closed]
        first += [exit for exit in exits if exit.code != -signal.SIGTERM] or exits
    return first


def _is_aftermath(raised: Raised) -> bool:
    """Whether an exception says nothing that a cause or a timeout in the logs does not."""
    log, traceback = raised
    timeouts = log.failures.get(TIMEOUT, [])
    stops = [seen for code in ("preempted", "node-lost") for seen in log.failures.get(code, ())]
    start = traceback.first.number
    if any(seen.line < start for seen in timeouts) or any(
        0 < start - seen.line < STOPPING_LINES for seen in stops
    ):
        return True
    # A CUDA error on one rank is why the others time out later.
    return raised.trace > Trace.TIMEOUT and not (
        timeouts and log.failures.keys() == {TIMEOUT} and "CUDA" in traceback.message
    )


def _precedes_known_failures(raised: Raised) -> bool:
    """A preemption does not count: the job was started again, or had crashed already."""
    failures = raised.log.failures
    lines = [seen.line for code in failures.keys() - {"preempted"} for seen in failures[code]]
    return bool(failures) and all(raised.traceback.first.number < line for line in lines)


def _crash(crashes: list[Raised], exits: list[Exit]) -> Finding:
    # A definite error on one rank is why the others' collectives fail, whoever printed first.
    first = min(crashes, key=lambda raised: raised.trace)
    traceback = first.traceback
    same = [r.traceback.rank for r in crashes if r.traceback.message == traceback.message]
    rank = rank_of(traceback, exits)
    if rank is None:
        rank = next((other for other in same if other is not None), None)
    found = _raised(first, rank, ERROR)
    if others := known_ranks(other for other in same if other != rank):
        found.evidence.append(text.sentence(f"{text.numbered('rank', others)} raised the same"))
    return found


def _raised(raised: Raised, rank: int | None, severity: Severity.ValueType) -> Finding:
    traceback = raised.traceback
    message = traceback.message[:200] or "the traceback is cut short"
    # NCCL's errors name their reason last.
    if "NCCL" in message and "Last error:" in (rest := [s.strip() for s in traceback.sequel])[:-1]:
        message += f" ({rest[rest.index('Last error:') + 1][:200]})"
    summary = f"{who([rank])} failed{frames.at(traceback.frames)}: {message}"
    lines = [line[:MAX_QUOTE] for line in traceback.lines]
    return finding(
        "rank-crashed",
        severity,
        summary,
        remedy=recognising.advice(whole_message(traceback)),
        ranks=known_ranks([rank]),
        sites=[] if rank is None else frames.sites_of(rank, traceback.frames),
        evidence=[f"{raised.log.file}:{traceback.first.number}: {lines[0]}", *lines[1:]],
    )


def _signalled(logs: Sequence[Log], exits: list[Exit], causes: list[Finding]) -> Iterator[Finding]:
    errors = {cause.code for cause in causes if cause.severity == ERROR}
    timeouts = [seen for log in logs for seen in log.failures.get(TIMEOUT, ())]
    waiting = {seen.rank for seen in timeouts}
    stopped = any(log.stops for log in logs)
    waited = any(KNOWN_FAILURES[code].symptom for log in logs for code in log.failures)
    for number in sorted({-exit.code for exit in exits if exit.code < 0}):
        ended = [exit for exit in exits if exit.code == -number]
        if timeouts:
            # The watchdog aborts its own rank, and whatever ends a waiting rank came too late.
            ended = [e for e in ended if number != signal.SIGABRT and e.rank not in waiting]
        if number == signal.SIGKILL:
            known = stopped or not errors.isdisjoint(_SENDS_SIGKILL)
        else:
            gave_up = number in (signal.SIGTERM, signal.SIGABRT) and waited
            known = bool(errors) or stopped or gave_up
        if ended and not known:
            yield _killed(number, ended, logs)


def _killed(number: int, ended: list[Exit], logs: Sequence[Log]) -> Finding:
    ranks = known_ranks(exit.rank for exit in ended)
    summary = f"{text.signal_name(number)} ended {who(ranks)}"
    evidence = quoted([exit.seen for exit in ended])
    if code := recognising.of_signal(number):
        summary += f", which nearly always means that {KNOWN_FAILURES[code].meaning}"
        return finding(code, ERROR, summary, ranks=ranks, evidence=evidence)
    if number == signal.SIGABRT:
        reasons = [seen for log in logs for seen in (*log.cuda_errors, log.unknown.fatal) if seen]
        evidence = quoted(reasons[:1]) + evidence
    remedy = next((advice for known, advice in _SIGNAL_REMEDIES.items() if known == number), "")
    return finding("rank-killed", ERROR, summary, remedy=remedy, ranks=ranks, evidence=evidence)


def _symptoms(logs: Sequence[Log], exits: list[Exit], own: list[Raised]) -> list[Finding]:
    """The best that can be said where no cause shows."""
    waits = [
        code
        for code, row in KNOWN_FAILURES.items()
        if row.symptom and any(code in log.failures for log in logs)
    ]
    calls = [log.roll_call for log in logs if not log.trained_after(log.roll_call.last_line)]
    absent = members.unanswered(calls, timed_out=bool(waits))
    if absent and (waits == ["node-missing"] or not (waits or exits)):
        return [absent]
    if waits:
        return [
            timeout_finding(logs) if waits[0] == TIMEOUT else known_failure(waits[0], logs, exits)
        ]
    consequences = [seen for log in logs for seen in log.consequences]
    for code in (code for log in logs for code in log.fallbacks):
        # A wait that failed beside a broken connection had been answered once.
        if not (KNOWN_FAILURES[code].symptom and consequences):
            return [known_failure(code, logs, exits)]
    stops = {number: seen for log in logs for number, seen in log.stops.items()}
    if None in stops:
        summary = "the scheduler ended the job at its time limit"
        return [finding("time-limit", ERROR, summary, evidence=[str(stops[None])])]
    for number, seen in stops.items():
        summary = f"{text.signal_name(number or 0)} stopped the launcher, and with it every rank"
        remedy = "Find who sent it: Ctrl-C, a scheduler's cancellation or preemption, or kill."
        return [finding("rank-killed", ERROR, summary, remedy=remedy, evidence=[str(seen)])]
    if errors := [s for log in logs for s in log.cuda_errors if not log.trained_after(s.line)]:
        ranks = known_ranks(seen.rank for seen in errors)
        remedy = recognising.advice(errors[0].text)
        return [finding("cuda-error", ERROR, remedy=remedy, ranks=ranks, evidence=quoted(errors))]

    victims = {seen.rank for seen in consequences if "ChildFailedError" not in seen.text}
    if failed := [e for e in exits if e.code > 0 and victims.isdisjoint({e.rank, None})]:
        first = max(failed, key=lambda exit: exit.seen.line)  # the banner's root cause is last
        summary = f"{who([first.rank])} exited with code {first.code}, and its error is not here"
        remedy = "Add that rank's own output; it comes before torchrun's summary."
        ranks, evidence = known_ranks([first.rank]), [str(first.seen)]
        if said := next((log.unknown.fatal for log in logs if log.unknown.fatal), None):
            summary = f"{who([first.rank])} exited with code {first.code}, after {said.text[:200]}"
            remedy, evidence = recognising.advice(said.text), [str(said), *evidence]
        return [
            finding("rank-crashed", ERROR, summary, remedy=remedy, ranks=ranks, evidence=evidence)
        ]
    cancelled = [log.cancelled for log in logs if log.cancelled]
    if cancelled and not any(log.unknown.fatal_before(log.cancelled) for log in logs):
        summary = "the job was cancelled, or interrupted with Ctrl-C"
        remedy = "If it had hung, give `muster diagnose` a `py-spy dump` of each rank next time."
        return [finding("rank-killed", ERROR, summary, remedy=remedy, evidence=quoted(cancelled))]
    if consequences:
        return [finding("peer-lost", ERROR, evidence=quoted(consequences))]
    for log in logs:
        if cut := log.unfinished:
            found = _raised(Raised(log, cut), cut.rank, WARNING)
            found.remedy = "Add the rest of the log: a traceback's last line names the error."
            return [found]
    if own:
        found = _raised(own[0], own[0].traceback.rank, WARNING)
        found.remedy = "The log goes on long after this, so the job caught the error or restarted."
        return [found]
    return []


def _asides(logs: Sequence[Log], causes: list[Finding]) -> Iterator[Finding]:
    """What is worth knowing, and need not have ended the job."""
    xids = {xid: seen for log in reversed(logs) for xid, seen in log.xids.items()}
    if xids:
        yield finding(
            "gpu-xid",
            NOTE if xids.keys() <= set(MILD_XIDS) else WARNING,
            f"the driver logged {text.numbered('Xid', xids)}"
            + next((f": {MEANINGS[xid]} ({xid})" for xid in xids if xid in MEANINGS), ""),
            remedy="These need no reset by themselves. 13, 31 and 43 usually mean a bug in a GPU "
            "kernel; 63, 92 and 94 mean failing memory if they recur; 144 to 149 are NVLink "
            "errors, which need a reset only if their line says Fatal.",
            evidence=[str(xids[xid]) for xid in sorted(xids)],
        )
    for found in (found for log in logs for found in log.figures.findings()):
        if not any(cause.code == found.code for cause in causes):
            yield found
    for code, row in KNOWN_FAILURES.items():
        seen = [line for log in logs for line in log.hints.get(code, ())]
        if not seen:
            continue
        if cause := next((cause for cause in causes if cause.code == code), None):
            cause.evidence.extend(quoted(seen)[:1])
        elif row.warning:
            yield finding(code, WARNING, row.warning, remedy=row.remedy, evidence=quoted(seen))
        else:
            yield finding(code, NOTE, evidence=quoted(seen))
