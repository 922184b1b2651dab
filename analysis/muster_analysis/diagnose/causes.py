"""Why a job failed, from all of its logs together.

One failure leaves many traces, and only the most telling is reported; see findings/ranking.py.
"""

import re
import signal
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from muster_analysis.diagnose.logs import Exit, Log, Seen
from muster_analysis.diagnose.timeouts import CODE as TIMEOUT
from muster_analysis.diagnose.timeouts import timeout_finding
from muster_analysis.findings import ERROR, NOTE, WARNING, finding, frames, recognising
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.lines import MAX_QUOTE
from muster_analysis.findings.ranking import Trace, trace_of
from muster_analysis.findings.tracebacks import Traceback
from muster_analysis.findings.xids import MILD_XIDS
from muster_proto.finding_pb2 import Finding, Severity, Site
from muster_proto.util import text

EVIDENCE_LINES = 3
# A log that runs on quietly for this many lines has survived its traceback.
SURVIVED_LINES = 500

# A launcher's account of its ranks' end, or of its own.
_LAUNCHER = re.compile(
    r"[\w.]*(?:ChildFailedError|Process(?:Raised|Exited)Exception|SignalException"
    r"|KeyboardInterrupt)|subprocess\.CalledProcessError.*(?:torchrun|python|deepspeed)"
)
_OOM_VICTIM = re.compile(r"process (?P<pid>\d{1,9}) \((?P<name>[^)]*)\)|task=([^,]*),pid=(\d{1,9})")
_RANK_PROCESS = re.compile(r"python|^pt_|torchrun|^ray::")
_SIGNAL_REMEDIES = {
    signal.SIGKILL: "SIGKILL often means that host memory ran out, but only the kernel's record "
    "proves it: add the output of dmesg on that node.",
    signal.SIGSEGV: "Native code crashed. PYTHONFAULTHANDLER=1 prints the Python stack next time.",
    signal.SIGABRT: "Native code gave up. Its reason is usually the last thing the rank printed.",
}


class _Raised(NamedTuple):
    log: Log
    traceback: Traceback

    @property
    def trace(self) -> Trace:
        return trace_of(self.traceback.message, codes=())


def explain(logs: Sequence[Log]) -> list[Finding]:
    exits = _first_exits(logs)
    causes = list(_table_causes(logs, exits))
    own = [raised for log in logs for raised in _own_exceptions(log)]
    fatal = [raised for raised in own if not _survived(raised)]
    timed_out = any(TIMEOUT in log.failures for log in logs)

    explained = timed_out or any(cause.severity == ERROR for cause in causes)
    if crashes := [r for r in fatal if not (explained and _is_aftermath(r))]:
        crash = _crash(crashes, exits)
        causes.insert(0 if _precedes_known_failures(crashes[0]) else len(causes), crash)
    causes += _signalled(logs, exits, causes)

    if not any(cause.severity == ERROR for cause in causes):
        causes += _symptoms(logs, exits, own)
    return [*causes, *_asides(logs, causes)]


def _first_exits(logs: Sequence[Log]) -> list[Exit]:
    """The ranks that ended by themselves, and not because the launcher was clearing up."""
    first = []
    for log in logs:
        exits = [exit for exit in log.exits if exit.pid not in log.closed]
        first += [exit for exit in exits if exit.code != -signal.SIGTERM] or exits
    return first


def _table_causes(logs: Sequence[Log], exits: list[Exit]) -> Iterator[Finding]:
    for code, entry in KNOWN_FAILURES.items():
        seen = [line for log in logs for line in log.failures.get(code, ())]
        if not seen or entry.symptom:
            continue
        if code == "host-oom":
            yield _host_oom(seen, exits)
            continue
        sites: dict[int, list[Site]] = {}
        ranks = {line.rank for line in seen}
        for log in logs:
            for traceback in log.tracebacks:
                if code in _codes_of(traceback):
                    rank = _rank_of(traceback, exits)
                    ranks.add(rank)
                    if rank is not None:
                        sites.setdefault(rank, frames.sites_of(rank, traceback.frames))
        yield finding(
            code,
            ERROR,
            ranks=_known(ranks),
            sites=[site for rank in sorted(sites) for site in sites[rank]],
            evidence=_evidence(seen),
        )


def _host_oom(records: list[Seen], exits: list[Exit]) -> Finding:
    """The kernel's log goes back for weeks, so its victim need not be this job's."""
    killed = [exit for exit in exits if exit.code == -signal.SIGKILL]
    ours = []
    for record in records:
        victim = _OOM_VICTIM.search(record.text)
        if not (victim and killed):
            ours.append(record)
            continue
        pid, name = int(victim["pid"] or victim[4]), victim["name"] or victim[3] or ""
        # In a container, the launcher and the kernel know a process by different numbers.
        if any(exit.pid == pid for exit in killed) or _RANK_PROCESS.search(name):
            ours.append(record)
    if not ours:
        summary = "the kernel killed a process for lack of memory, but not one of this job's"
        return finding("host-oom", WARNING, summary, evidence=_evidence(records))
    evidence = _evidence(ours) + _evidence([exit.seen for exit in killed])
    return finding("host-oom", ERROR, ranks=_known(exit.rank for exit in killed), evidence=evidence)


def _whole_message(traceback: Traceback) -> str:
    """torch's own errors run on over several lines. What follows any other is no part of it."""
    runs_on = traceback.message.startswith(("RuntimeError", "ImportError", "OSError", "torch."))
    return "\n".join([traceback.message, *(traceback.sequel if runs_on else ())])


def _codes_of(traceback: Traceback) -> set[str]:
    return set(recognising.recognise(_whole_message(traceback)))


def _own_exceptions(log: Log) -> Iterator[_Raised]:
    """The last exception of each chain that neither the table nor another rank accounts for."""
    accounted: set[int] = set()
    own: dict[int, Traceback] = {}
    for traceback in log.tracebacks:
        message = _whole_message(traceback)
        secondhand = (
            id(traceback.context) in accounted
            or _LAUNCHER.match(traceback.message)
            or recognising.is_consequence(message)
        )
        if secondhand or _codes_of(traceback):
            accounted.add(id(traceback))
        else:
            own[id(traceback)] = traceback
        if not secondhand:
            own.pop(id(traceback.context), None)
    return (_Raised(log, traceback) for traceback in own.values())


def _survived(raised: _Raised) -> bool:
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
    return end - reached > SURVIVED_LINES


def _is_aftermath(raised: _Raised) -> bool:
    """Whether an exception says nothing that a cause or a timeout in the logs does not."""
    log, traceback = raised
    timeouts = log.failures.get(TIMEOUT, [])
    if any(seen.line < traceback.first.number for seen in timeouts):
        return True
    # A CUDA error on one rank is why the others time out later.
    return raised.trace > Trace.TIMEOUT and not (
        timeouts and log.failures.keys() == {TIMEOUT} and "CUDA" in traceback.message
    )


def _precedes_known_failures(raised: _Raised) -> bool:
    lines = [seen.line for lines in raised.log.failures.values() for seen in lines]
    return bool(lines) and raised.traceback.first.number < min(lines)


def _rank_of(traceback: Traceback, exits: list[Exit]) -> int | None:
    """Old torch puts no rank before a traceback, but the banner may leave only one candidate."""
    failed = {exit.rank for exit in exits if exit.code > 0}
    return failed.pop() if traceback.rank is None and len(failed) == 1 else traceback.rank


def _crash(crashes: list[_Raised], exits: list[Exit]) -> Finding:
    # A definite error on one rank is why the others' collectives fail, whoever printed first.
    first = min(crashes, key=lambda raised: raised.trace)
    traceback = first.traceback
    same = [r.traceback.rank for r in crashes if r.traceback.message == traceback.message]
    rank = _rank_of(traceback, exits)
    if rank is None:
        rank = next((other for other in same if other is not None), None)
    found = _raised(first, rank, ERROR)
    if others := _known(other for other in same if other != rank):
        found.evidence.append(text.sentence(f"{text.numbered('rank', others)} raised the same"))
    return found


def _raised(raised: _Raised, rank: int | None, severity: Severity.ValueType) -> Finding:
    traceback = raised.traceback
    message = traceback.message[:200] or "the traceback is cut short"
    summary = f"{_who([rank])} failed{frames.at(traceback.frames)}: {message}"
    lines = [line[:MAX_QUOTE] for line in traceback.lines]
    return finding(
        "rank-crashed",
        severity,
        summary,
        ranks=_known([rank]),
        sites=[] if rank is None else frames.sites_of(rank, traceback.frames),
        evidence=[f"{raised.log.file}:{traceback.first.number}: {lines[0]}", *lines[1:]],
    )


def _signalled(logs: Sequence[Log], exits: list[Exit], causes: list[Finding]) -> Iterator[Finding]:
    errors = {cause.code for cause in causes if cause.severity == ERROR}
    timeouts = [seen for log in logs for seen in log.failures.get(TIMEOUT, ())]
    waiting = {seen.rank for seen in timeouts}
    stopped = any(log.stops for log in logs)
    for number in sorted({-exit.code for exit in exits if exit.code < 0}):
        ended = [exit for exit in exits if exit.code == -number]
        if timeouts:
            # The watchdog aborts its own rank, and whatever ends a waiting rank came too late.
            ended = [e for e in ended if number != signal.SIGABRT and e.rank not in waiting]
        if number == signal.SIGKILL:
            known = "host-oom" in errors or "launcher-hangup" in errors or stopped
        else:
            known = bool(errors) or stopped or (number == signal.SIGTERM and bool(timeouts))
        if ended and not known:
            yield _killed(number, ended, logs)


def _killed(number: int, ended: list[Exit], logs: Sequence[Log]) -> Finding:
    ranks = _known(exit.rank for exit in ended)
    summary = f"{text.signal_name(number)} ended {_who(ranks)}"
    evidence = _evidence([exit.seen for exit in ended])
    if code := recognising.of_signal(number):
        summary += f", which nearly always means that {KNOWN_FAILURES[code].meaning}"
        return finding(code, ERROR, summary, ranks=ranks, evidence=evidence)
    if number == signal.SIGABRT:
        evidence = _evidence([seen for log in logs for seen in log.cuda_errors])[:1] + evidence
    remedy = next((advice for known, advice in _SIGNAL_REMEDIES.items() if known == number), "")
    return finding("rank-killed", ERROR, summary, remedy=remedy, ranks=ranks, evidence=evidence)


def _symptoms(logs: Sequence[Log], exits: list[Exit], own: list[_Raised]) -> list[Finding]:
    """The best that can be said where no cause shows."""
    if any(TIMEOUT in log.failures for log in logs):
        return [timeout_finding(logs)]
    stops = {number: seen for log in logs for number, seen in log.stops.items()}
    if None in stops:
        summary = "the scheduler ended the job at its time limit"
        return [finding("time-limit", ERROR, summary, evidence=[str(stops[None])])]
    for number, seen in stops.items():
        summary = f"{text.signal_name(number or 0)} stopped the launcher, and with it every rank"
        remedy = "Find who sent it: Ctrl-C, a scheduler's cancellation or preemption, or kill."
        return [finding("rank-killed", ERROR, summary, remedy=remedy, evidence=[str(seen)])]
    if errors := [seen for log in logs for seen in log.cuda_errors]:
        ranks = _known(seen.rank for seen in errors)
        return [finding("cuda-error", ERROR, ranks=ranks, evidence=_evidence(errors))]

    consequences = [seen for log in logs for seen in log.consequences]
    victims = {seen.rank for seen in consequences if "ChildFailedError" not in seen.text}
    if failed := [e for e in exits if e.code > 0 and victims.isdisjoint({e.rank, None})]:
        first = max(failed, key=lambda exit: exit.seen.line)  # the banner's root cause is last
        summary = f"{_who([first.rank])} exited with code {first.code}, and its error is not here"
        remedy = "Add that rank's own output; it comes before torchrun's summary."
        ranks, evidence = _known([first.rank]), [str(first.seen)]
        return [
            finding("rank-crashed", ERROR, summary, remedy=remedy, ranks=ranks, evidence=evidence)
        ]
    if consequences:
        return [finding("peer-lost", ERROR, evidence=_evidence(consequences))]
    for log in logs:
        if cut := log.unfinished:
            found = _raised(_Raised(log, cut), cut.rank, WARNING)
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
            f"the driver logged {text.numbered('Xid', xids)}",
            remedy="These need no reset by themselves. 13, 31 and 43 usually mean a bug in a GPU "
            "kernel; 63, 92 and 94 mean failing memory if they recur; 144 to 149 are NVLink "
            "errors, which need a reset only if their line says Fatal.",
            evidence=[str(xids[xid]) for xid in sorted(xids)],
        )
    for code in KNOWN_FAILURES:
        seen = [line for log in logs for line in log.hints.get(code, ())]
        if not seen:
            continue
        if cause := next((cause for cause in causes if cause.code == code), None):
            cause.evidence.extend(_evidence(seen)[:1])
        elif code == "wrong-interface":
            summary = "NCCL chose a container's interface, which other nodes usually cannot reach"
            yield finding(code, WARNING, summary, evidence=_evidence(seen))
        else:
            yield finding(code, NOTE, evidence=_evidence(seen))


def _evidence(lines: list[Seen]) -> list[str]:
    """The first few, without the same message from every rank and every step."""
    files = list(dict.fromkeys(line.file for line in lines))
    distinct: dict[str, Seen] = {}
    for line in sorted(lines, key=lambda line: (files.index(line.file), line.line)):
        # Two GPUs that fell off the bus differ only in their addresses.
        shape = line.text if "NVRM" in line.text else re.sub(r"\d+", "", line.text)
        distinct.setdefault(shape, line)
    return [str(line) for line in distinct.values()][:EVIDENCE_LINES]


def _known(ranks: Iterable[int | None]) -> list[int]:
    return sorted({rank for rank in ranks if rank is not None})


def _who(ranks: Iterable[int | None]) -> str:
    known = _known(ranks)
    return text.numbered("rank", known) if known else "a process"
