"""Findings for the known failures that logs show."""

import re
import signal
from collections.abc import Iterator, Sequence

from muster_analysis.diagnose.exceptions import Raised, codes_of, rank_of, survived
from muster_analysis.diagnose.logs import Exit, Log
from muster_analysis.diagnose.seen import SURVIVED_LINES, Seen, known_ranks, quoted, who
from muster_analysis.findings import ERROR, WARNING, finding, frames, recognising
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.ranking import Trace
from muster_proto.finding_pb2 import Finding, Site

_OOM_VICTIM = re.compile(r"process (?P<pid>\d{1,9}) \((?P<name>[^)]*)\)|task=([^,]*),pid=(\d{1,9})")
_GPU_LIBRARY = re.compile(r"CUBLAS_STATUS|CUDNN_STATUS")
_RANK_PROCESS = re.compile(r"python|^pt_|torchrun|^ray::")


def known_causes(logs: Sequence[Log], exits: list[Exit], fatal: list[Raised]) -> Iterator[Finding]:
    """`fatal` are the ranks' own exceptions that ended them."""
    shown = [code for code in KNOWN_FAILURES if any(code in log.failures for log in logs)]
    found = {
        code: known_failure(code, logs, exits) for code in shown if not KNOWN_FAILURES[code].symptom
    }
    for code, cause in found.items():
        # Saved logs hold launchers' lines too, and those that lose a port join its winner.
        survivable = KNOWN_FAILURES[code].survivable or code == "address-in-use"
        if survivable and all(_outlived(code, log, fatal) for log in logs):
            cause.severity = WARNING
            cause.evidence.append("The job went on after this.")
    ending = [code for code, cause in found.items() if cause.severity == ERROR]
    followers = set(ending) - set(recognising.without_followers(ending))
    return (cause for code, cause in found.items() if code not in followers)


def known_failure(code: str, logs: Sequence[Log], exits: list[Exit]) -> Finding:
    seen = [line for log in logs for line in log.failures.get(code, ())]
    seen = seen or [line for log in logs for line in log.fallbacks.get(code, ())]
    if code == "host-oom":
        return _host_oom(seen, exits)
    sites: dict[int, list[Site]] = {}
    ranks = {line.rank for line in seen}
    where = ""
    for traceback in (traceback for log in logs for traceback in log.tracebacks):
        # After a kernel's assertion, whichever library next uses the GPU raises in its own words.
        noticed = code == "device-assert" and _GPU_LIBRARY.search(traceback.message)
        if noticed or code in codes_of(traceback):
            rank = rank_of(traceback, exits)
            ranks.add(rank)
            where = frames.at(traceback.frames) or where
            if rank is not None:
                sites.setdefault(rank, frames.sites_of(rank, traceback.frames))
    summary, remedy = recognising.words_for(code, [line.text for line in seen])
    evidence = quoted(seen)
    if KNOWN_FAILURES[code].from_victims:
        ranks = {rank for line in seen for rank in line.blamed}
        summary += f": {who(ranks)}" if ranks else ""
    if where and not sites:
        evidence.append(f"It was raised{where}.")
    return finding(
        code,
        ERROR,
        summary,
        remedy=remedy,
        ranks=known_ranks(ranks),
        sites=[site for rank in sorted(sites) for site in sites[rank]],
        evidence=evidence,
    )


def _outlived(code: str, log: Log, fatal: list[Raised]) -> bool:
    if code not in log.failures:
        return True
    last = max(seen.line for seen in log.failures[code])
    if own := [traceback for traceback in log.tracebacks if code in codes_of(traceback)]:
        went_on = log.last_line - last > SURVIVED_LINES or log.trained_after(last)
        return went_on and survived(Raised(log, own[-1]))
    later = [r for r in fatal if r.log is log and r.traceback.first.number > last]
    # A scheduler's signal can surface as any exception, and the job may train through its grace.
    if code != "preempted" and (
        log.trained_after(last) or any(raised.trace is Trace.OWN_ERROR for raised in later)
    ):
        return True
    endings = [*(exit.seen.line for exit in log.exits), *(t.first.number for t in log.tracebacks)]
    end = min((line for line in endings if line > last), default=log.last_line)
    return end - last > SURVIVED_LINES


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
        return finding("host-oom", WARNING, summary, evidence=quoted(records))
    evidence = quoted(ours) + quoted([exit.seen for exit in killed])
    summary, remedy = recognising.words_for("host-oom", [record.text for record in ours])
    ranks = known_ranks([*(exit.rank for exit in killed), *(record.rank for record in ours)])
    return finding("host-oom", ERROR, summary, remedy=remedy, ranks=ranks, evidence=evidence)
