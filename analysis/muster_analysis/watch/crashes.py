"""The first cause of a failed attempt, apart from the failures that it caused."""

import functools
import math
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from muster_analysis.findings import ERROR, finding, frames, recognising
from muster_analysis.findings.codes import CODES
from muster_analysis.findings.known_failures import KNOWN_FAILURES
from muster_analysis.findings.ranking import Trace, trace_of
from muster_analysis.watch import verdicts
from muster_analysis.watch.stalls import Stall
from muster_proto import watch_pb2
from muster_proto.finding_pb2 import Finding, Frame, Stack
from muster_proto.specs import WARNING_SIGNALS
from muster_proto.util import text
from muster_proto.watch_pb2 import Exit, Failure, RankObservation

# Older output tells of trouble that the script survived.
RECENT_LINES = 60

# Exceptions that pass on a native library's trouble, whose cause is in the lines before.
_NATIVE_ERROR = re.compile(r"[\w.]*(?:Runtime|Dist\w*|Accelerator|Cuda|OS)Error\b")
_NUMBER = re.compile(r"\d+")
# How other launchers say which rank died of what.
_OBITUARIES = (
    re.compile(r"failed \(exitcode: (?P<code>-?\d{1,3})\) local_rank: (?P<rank>\d{1,6})"),
    re.compile(r"process (?P<rank>\d{1,6}) terminated with exit code (?P<code>\d{1,3})"),
    re.compile(r"process (?P<rank>\d{1,6}) terminated with signal (?P<name>SIG[A-Z0-9]+)"),
)
_NATIVE_REMEDY = (
    "Native code crashed under this line. Look for an extension built for another torch or CUDA."
)


@dataclass(frozen=True)
class _Death:
    rank: int
    at: float
    code: int | None
    failure: Failure | None
    stack: Sequence[Frame]
    last_lines: list[str]
    # The table's codes that its last words show, with the line.
    recognised: dict[str, str]
    output: str = ""

    @property
    def words(self) -> str:
        return self.failure.message if self.failure else "\n".join(self.last_lines[-8:])

    @functools.cached_property
    def trace(self) -> Trace:
        could_speak = (
            self.failure or self.code is None or self.code > 0 or self.code == -signal.SIGABRT
        )
        return trace_of(self.words if could_speak else "", self.recognised)

    @property
    def is_consequence(self) -> bool:
        return self.trace is Trace.CONSEQUENCE

    @property
    def likeness(self) -> tuple[object, ...]:
        message = _NUMBER.sub("", self.failure.message.partition("\n")[0]) if self.failure else ""
        return message or self.code, frames.at(self.stack), tuple(self.recognised)


def explain(ranks: Sequence[RankObservation], end: Exit, stall: Stall | None) -> list[Finding]:
    """`stall` is the last one seen, which tells who was missing if PyTorch timed out."""
    obituaries = _obituaries(end.output_tail)
    deaths = [d for rank in ranks if (d := _death(rank, end, obituaries.get(rank.rank)))]
    # Unlike a saved log, a live job shows who died first, and that outweighs the ranking.
    deaths.sort(key=lambda death: (death.at, death.rank))
    causes = [death for death in deaths if not death.is_consequence]
    if causes and causes[0].trace is Trace.TIMEOUT:
        victims = [death for death in causes if death.trace is Trace.TIMEOUT]
        if "watchdog-timeout" in causes[0].recognised:
            return _timeout(victims, ranks, stall)
        return [_wait_in_vain(victims, ranks, end)]
    if deaths and not causes:
        causes = _raised_before_leaving(ranks, {death.rank for death in deaths})
        deaths = [*causes, *deaths]
    if causes:
        found = _cause(causes[0], deaths, end)
        if found.code == "collective-mismatch":
            # The rank that notices is whichever received the odd message, not the odd one.
            found.ranks[:] = [rank.rank for rank in ranks]
        return [found]
    if deaths and (vanished := _vanished(deaths, ranks)):
        return [_cause(vanished[0], [*vanished, *deaths], end)]
    if deaths:
        return [_desertion(deaths, ranks) or _cause(deaths[0], deaths, end)]
    return [_command_failure(end)]


def has_failed(rank: RankObservation) -> bool:
    return rank.exit_code != 0 or rank.heartbeat.HasField("failure")


def _obituaries(output: str) -> dict[int, int]:
    codes = {}
    for match in (m for pattern in _OBITUARIES for m in pattern.finditer(output)):
        name = match.groupdict().get("name")
        codes[int(match["rank"])] = -getattr(signal, name, 0) if name else int(match["code"])
    return codes


def _death(rank: RankObservation, end: Exit, obituary: int | None) -> _Death | None:
    beat = rank.heartbeat
    code = rank.exit_code if rank.HasField("exit_code") else obituary
    failure = beat.failure if beat.HasField("failure") else None
    crash: Sequence[Frame] = next((dump.frames for dump in rank.dumps if dump.label == "crash"), [])
    if rank.stopped_by_muster or code == 0 or not (code or failure or crash):
        return None
    killed = code in (-signal.SIGKILL, -signal.SIGTERM)
    lines = [] if killed else (rank.output_tail or end.output_tail).splitlines()[-RECENT_LINES:]
    if failure is None and code and code > 0 and rank.output_tail:
        # A script or a framework may print the exception itself, and exit.
        failure = next(reversed(recognising.tracebacks("\n".join(lines))), None)
    recognised = recognising.recognise(failure.message, failure.traceback) if failure else {}
    if failure is None or (_NATIVE_ERROR.match(failure.message) and not recognised):
        recognised = recognising.recognise("\n".join(lines))
        if failure:
            # Had one of these been fatal, it would be the exception, or be chained to it.
            chained = recognising.recognise(failure.traceback) if _is_vague(failure) else {}
            recognised = {
                known: line
                for known, line in recognised.items()
                if known in chained or not KNOWN_FAILURES[known].survivable
            }
    at = beat.finished_at or rank.exited_at or math.inf
    stack = failure.frames if failure else crash
    output = "" if killed else rank.output_tail or end.output_tail
    return _Death(rank.rank, at, code, failure, stack, lines, recognised, output)


def _is_vague(failure: Failure) -> bool:
    return trace_of(failure.message, codes=()) is Trace.VAGUE_ERROR


def _cause(first: _Death, deaths: list[_Death], end: Exit) -> Finding:
    alike = [death for death in deaths if death.likeness == first.likeness]
    who, where = text.numbered("rank", (death.rank for death in alike)), frames.at(first.stack)
    number = -first.code if first.code and first.code < 0 and not first.failure else 0
    remedy = ""
    if first.failure:
        code, summary = "rank-crashed", f"{who} raised {frames.headline(first.failure)}{where}"
        evidence = first.failure.traceback.splitlines()
    elif number or first.code is None:
        code, summary = "rank-killed", f"{who} died of {text.signal_name(number)}{where}"
        evidence = first.last_lines[-5:]
        native = signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE
        if number in native or (first.stack and not number):
            remedy = _NATIVE_REMEDY
        elif number in WARNING_SIGNALS:
            remedy = (
                "Schedulers warn of a time limit with this signal, and the script has no handler "
                "for it. Add one that saves a checkpoint, or ask for no warning."
            )
    else:
        code, summary = "rank-crashed", f"{who} exited with code {first.code}"
        evidence = first.last_lines[-10:]

    unexplained = first.code is None and not first.failure and not first.stack
    killed = first.code in (-signal.SIGKILL, 137) or "signal: Killed" in first.words
    out_of_memory = killed or unexplained
    known, line = next(iter(first.recognised.items()), ("", ""))
    if out_of_memory and end.oom_kills:
        known, line = "host-oom", f"The kernel's oom_kill counter rose by {end.oom_kills}."
    elif not known and (known := recognising.of_signal(number)):
        line = f"{text.signal_name(number)} with no message most often means this."
    if known:
        # A kernel prints its assertion well before Python raises for it.
        lines = [line, *recognising.lines_of(known, first.output)[:1]]
        meaning, remedy = recognising.words_for(known, lines)
        code, summary = known, f"{meaning}: {summary}"
    else:
        lines = [line for line in first.last_lines if "NCCL WARN" in line][:1]
        lines = [line for line in lines if not recognising.is_consequence(line)]
        if lines and first.trace is Trace.VAGUE_ERROR:
            remedy = CODES["nccl-warning"].remedy
        elif not number:
            remedy = remedy or recognising.advice(first.words)
    evidence += [new for new in dict.fromkeys(lines) if not any(new in old for old in evidence)]

    return finding(
        code,
        ERROR,
        summary,
        remedy=remedy,
        ranks=sorted(death.rank for death in alike),
        sites=[site for death in alike for site in frames.sites_of(death.rank, death.stack)],
        stacks=[] if first.failure else _stacks(alike, f"at {text.signal_name(number)}"),
        evidence=[*evidence, *_aftermath([death for death in deaths if death not in alike])],
    )


def _raised_before_leaving(ranks: Sequence[RankObservation], failed: set[int]) -> list[_Death]:
    """Ranks whose `finally` block closed their connections before their exception could show."""
    errors = {r.rank: r.heartbeat.handling for r in ranks if r.heartbeat.HasField("handling")}
    deaths = [
        _Death(rank, 0, None, error, error.frames, [], recognising.recognise(error.message))
        for rank, error in errors.items()
        if rank not in failed
    ]
    return [death for death in deaths if not death.is_consequence]


def _vanished(victims: list[_Death], ranks: Sequence[RankObservation]) -> list[_Death]:
    """Ranks that ended without Python's exit handlers, under a launcher that kept their code."""
    failed = {death.rank for death in victims}
    return [
        _Death(rank.rank, math.inf, None, None, [], [], {})
        for rank in ranks
        if rank.rank not in failed
        and rank.state == watch_pb2.PROCESS_STATE_EXITED
        and rank.heartbeat.joined
        and not (rank.stopped_by_muster or rank.heartbeat.left)
        and not (rank.HasField("exit_code") or rank.heartbeat.HasField("finished_at"))
    ]


def _desertion(victims: list[_Death], ranks: Sequence[RankObservation]) -> Finding | None:
    """Everyone who failed lost a connection, so the cause is a rank that left without failing."""
    failed = {death.rank for death in victims}
    left = [
        rank
        for rank in ranks
        if rank.rank not in failed
        and (
            rank.heartbeat.left
            or (rank.state == watch_pb2.PROCESS_STATE_EXITED and not rank.stopped_by_muster)
        )
    ]
    if not left:
        return None
    first = victims[0]
    summary = (
        f"{text.numbered('rank', (rank.rank for rank in left))} left the job early with no error, "
        f"and rank {first.rank} then lost its connection{frames.at(first.stack)}"
    )
    places: list[tuple[int, Sequence[Frame]]] = [
        (rank.rank, rank.heartbeat.left_at) for rank in left
    ]
    places += [(death.rank, death.stack) for death in victims]
    return finding(
        "rank-exited",
        ERROR,
        summary,
        ranks=[rank.rank for rank in left],
        sites=[site for number, stack in places for site in frames.sites_of(number, stack)],
        evidence=_aftermath(victims),
    )


def _wait_in_vain(victims: list[_Death], ranks: Sequence[RankObservation], end: Exit) -> Finding:
    """Ranks gave up on another as they set up. The fault is that one's, and not their own."""
    found = _cause(victims[0], victims, end)
    late = {rank for death in victims for rank in recognising.blamed_in(death.words, death.rank)}
    found.ranks[:] = sorted(late)
    if late:
        found.evidence.append(f"The wait was for {text.numbered('rank', late)}.")
    for rank in ranks:
        if rank.rank in late and rank.dumps:
            found.sites.extend(frames.sites_of(rank.rank, rank.dumps[-1].frames))
    return found


def _timeout(
    victims: list[_Death], ranks: Sequence[RankObservation], stall: Stall | None
) -> list[Finding]:
    numbers = {death.rank for death in victims}
    missing = stall.culprits if stall else {rank.rank for rank in ranks} - numbers
    summary = f"PyTorch's own timeout ended a collective on {text.numbered('rank', numbers)}"
    if missing and not (stall and stall.code != "rank-stuck"):
        summary += f", while waiting for {text.numbered('rank', missing)}"
    symptom = finding(
        "watchdog-timeout",
        ERROR,
        summary,
        remedy="If the wait was legitimate, pass a longer timeout to init_process_group.",
        ranks=sorted(missing),
        sites=[site for death in victims for site in frames.sites_of(death.rank, death.stack)],
        evidence=[*victims[0].recognised.values()],
    )
    return [verdicts.verdict(stall, ERROR), symptom] if stall else [symptom]


def _command_failure(end: Exit) -> Finding:
    """No rank is known to have failed, yet the command that starts them did."""
    lines = end.output_tail.splitlines()[-RECENT_LINES:]
    if end.error or not end.HasField("code"):
        return finding("launch-failed", ERROR, end.error, evidence=lines[-10:])
    # A launcher's own traceback only says that its child failed.
    found = recognising.tracebacks(end.output_tail)
    users = [f for f in found if any(not frames.is_library(frame.file) for frame in f.frames)]
    failure = next(reversed(users or found), None)
    ended = (
        f"died of {text.signal_name(-end.code)}" if end.code < 0 else f"exited with code {end.code}"
    )
    summary = f"the command that starts the ranks {ended}"
    if failure:
        summary += f" after {frames.headline(failure)}{frames.at(failure.frames)}"
    known, line = next(iter(recognising.recognise("\n".join(lines)).items()), ("", ""))
    words = failure.message if failure else "\n".join(lines[-3:])
    remedy = recognising.advice(words) or "Read the command's last output."
    if known:
        meaning, remedy = recognising.words_for(known, [line])
        summary = f"{meaning}: {summary}"
    return finding(
        known or ("rank-killed" if end.code < 0 else "rank-crashed"),
        ERROR,
        summary,
        remedy=remedy,
        sites=frames.sites_of(0, failure.frames) if failure else [],
        evidence=failure.traceback.splitlines() if failure else lines[-10:],
    )


def _aftermath(deaths: list[_Death]) -> list[str]:
    lines = []
    if cut_off := [death.rank for death in deaths if death.is_consequence]:
        lines.append(f"As a consequence, {text.numbered('rank', cut_off)} lost a connection.")
    for death in [death for death in deaths if not death.is_consequence][:3]:
        what = frames.headline(death.failure) if death.failure else f"exit code {death.code}"
        lines.append(f"Rank {death.rank} failed later, with {what}.")
    return lines


def _stacks(deaths: list[_Death], label: str) -> list[Stack]:
    return frames.grouped(
        Stack(ranks=[d.rank], label=label, frames=d.stack) for d in deaths if d.stack
    )
