"""What a job's log or the kernel's says happened. `causes` decides what it means."""

import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from muster_analysis.diagnose import losses, unexplained
from muster_analysis.diagnose.members import RollCall
from muster_analysis.diagnose.seen import MAX_KEPT, Seen
from muster_analysis.findings import recognising
from muster_analysis.findings.known_failures import CONSEQUENCES, KNOWN_FAILURES
from muster_analysis.findings.lines import MAX_QUOTE, Found, Text
from muster_analysis.findings.recognising import Weight
from muster_analysis.findings.tracebacks import HEADING, Traceback, read_tracebacks
from muster_analysis.findings.xids import FATAL_XID_MESSAGES, FATAL_XIDS

MAX_TRACEBACK_LINES = 20_000

_CODE, _RANK, _PID = r"(?P<code>-?\d{1,3})", r"(?P<rank>\d{1,6})", r"(?P<pid>\d{1,9})"
_LOCAL, _SIGNAL = r"(?P<local>\d{1,3})", r"(?P<signal>SIG[A-Z]{2,4}|\d\d?)"
# torchrun's banner and its own line, then mp.spawn, DeepSpeed, accelerate, mpirun and Lightning.
_EXITS = (
    rf"(?:rank : {_RANK} \(local_rank: {_LOCAL}\)\n?)?exitcode : {_CODE} \(pid: {_PID}\)",
    rf"failed \(exitcode: {_CODE}\)(?: local_rank: {_LOCAL})?(?: \(pid: {_PID}\))?",
    rf"process {_RANK} terminated with (?:signal {_SIGNAL}|exit code {_CODE})",
    rf"exits with return code = {_CODE}",
    r"died with <Signals\.(?P<signal>SIG[A-Z]+)",
    rf"process rank {_RANK} with PID.*exited on signal {_SIGNAL}",
    rf"Child process with PID {_PID} terminated with code {_CODE}",
)
_CLOSED = (
    r"Sending process (\d{1,9}) closing signal",
    r"Unable to shutdown process (\d{1,9}) via",
)
_STOPS = (
    r"Received (?:Signals\.)?(?P<signal>SIG[A-Z]+|\d\d?) death signal",
    r"DUE TO TIME LIMIT",
    r"has exceeded its time limit and its allocation",
    r"TERM_RUNLIMIT: job killed",
    r"PBS: job killed: walltime",
)
# Ctrl-C and scancel. People also use them on a job that has already failed or hung.
_CANCELS = (r"\*\*\* JOB \d+ ON.{0,80}?CANCELLED AT [\dT:.-]+ \*\*\*", r"TERM_OWNER: job killed")
# What the watchdog says after its first line, which a paste may have left out.
_GIVING_UP = (
    r"detected by watchdog at work",
    r"Timeout at NCCL work",
    r"Some NCCL operations have failed or timed out",
)
_CUDA_ERRORS = (r"Cuda failure", r"CUDA error(?::|at)")
_XID = r"Xid \((?:PCI:)?[\da-fA-F:.]{1,20}\): (\d{1,3})"
_WORK = r"WorkNCCL\((?:SeqNum=(\d{1,18}),)? OpType=(\w+)"
_WORLD_SIZE = re.compile(r"(?i:\bnranks|\bworld[_ ]size)['\"]?\s*[:= ]\s*(\d{1,5})\b")
_NCCL_RANK = re.compile(r"\brank (\d{1,5}) n[rR]anks \d")
_JOB = re.compile(r"NCCL (?:INFO|WARN)|torch[./]distributed|ProcessGroup|\[c10d\]|\[Gloo\]")
_KERNEL = re.compile(r"NVRM: |\bkernel: |Linux version \d|oom-kill|total-vm:")

LANDMARKS = {
    **{
        pattern: 4
        for row in KNOWN_FAILURES.values()
        for pattern in (*row.patterns, *row.fallbacks, *row.hints)
    },
    **losses.LANDMARKS,
    **unexplained.LANDMARKS,
    **dict.fromkeys((*CONSEQUENCES, *_STOPS, *_CUDA_ERRORS, *_CLOSED, _XID), 2),
    **dict.fromkeys(_EXITS, 8),
    re.escape(HEADING).replace("\\ ", " "): 32,
    # A timeout that went unread would turn its rank into a suspect.
    **dict.fromkeys(KNOWN_FAILURES["watchdog-timeout"].patterns, 128),
}


class Exit(NamedTuple):
    seen: Seen
    # Negative for a signal.
    code: int
    rank: int | None
    pid: int | None


@dataclass
class Log:
    file: str
    kinds: set[str] = field(default_factory=set)
    last_line: int = 0
    # The lines that show known failures, by code.
    failures: dict[str, list[Seen]] = field(default_factory=dict)
    fallbacks: dict[str, list[Seen]] = field(default_factory=dict)
    hints: dict[str, list[Seen]] = field(default_factory=dict)
    # Those that leave the GPU in use, by number.
    xids: dict[int, Seen] = field(default_factory=dict)
    tracebacks: list[Traceback] = field(default_factory=list)
    unfinished: Traceback | None = None
    exits: list[Exit] = field(default_factory=list)
    # The processes that the launcher itself ended.
    closed: set[int] = field(default_factory=set)
    # The launcher was told to stop: by which signal, or None for a scheduler's time limit.
    stops: dict[int | None, Seen] = field(default_factory=dict)
    cancelled: Seen | None = None
    # The ranks whose watchdog ended them.
    gave_up: set[int | None] = field(default_factory=set)
    consequences: list[Seen] = field(default_factory=list)
    cuda_errors: list[Seen] = field(default_factory=list)
    # The number and the name of the collective that timed out, by line.
    collectives: dict[int, tuple[int | None, str]] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)
    world_size: int = 0
    # The rank of this node's local rank 0, if a banner shows it.
    first_rank: int | None = None
    roll_call: RollCall = field(default_factory=RollCall)
    figures: losses.Losses = field(default_factory=losses.Losses)
    unknown: unexplained.Unexplained = field(default_factory=unexplained.Unexplained)

    def read(self, text: Text) -> None:
        if not text.lines:
            return
        self.last_line = text.lines[-1].number
        self.ranks.update(line.rank for line in text.lines if line.rank is not None)
        self.ranks.update(map(int, _NCCL_RANK.findall(text.plain)))
        self.world_size = max([self.world_size, *map(int, _WORLD_SIZE.findall(text.plain))])
        self._read_failures(text)
        self._read_endings(text)
        caught = self._read_tracebacks(text)
        self.roll_call.read(text, self.file)
        self.figures.read(text, self.file)
        self.unknown.read(text, self.file, self._known_lines(), caught)
        if (
            self.ranks
            or self.exits
            or self.tracebacks
            or self.unfinished
            or self.roll_call.members
            or self.figures.bad
            or _JOB.search(text.plain)
        ):
            self.kinds.add("job log")
        if _KERNEL.search(text.plain):
            self.kinds.add("kernel log")

    def trained_after(self, line: int) -> bool:
        """Whether training went on to the end of the log.

        A failing job's buffered output can follow its error, so any later sign of an end denies it.
        """
        waits = [
            seen
            for code, lines in self.failures.items()
            if KNOWN_FAILURES[code].symptom
            for seen in lines
        ]
        endings = [*(exit.seen for exit in self.exits), *self.consequences, *waits]
        return (
            self.figures.follow(line)
            and all(seen.line < line for seen in endings)
            and all(traceback.first.number < line for traceback in self.tracebacks)
        )

    def _known_lines(self) -> set[int]:
        kinds = (*self.failures.values(), *self.hints.values(), self.consequences, self.cuda_errors)
        return {seen.line for lines in kinds for seen in lines}

    def _seen(self, text: Text, found: Found) -> Seen:
        line = found.line
        blamed = tuple(recognising.blamed(found, line.rank))
        return Seen(self.file, line.number, line.rank, text.quote(found), blamed)

    def _keep(self, kept: list[Seen], text: Text, found: Found) -> None:
        if len(kept) < MAX_KEPT:
            kept.append(self._seen(text, found))

    def _read_failures(self, text: Text) -> None:
        kept = dict(zip(Weight, (self.failures, self.fallbacks, self.hints), strict=True))
        for code, found, weight in recognising.sightings(text):
            self._keep(kept[weight].setdefault(code, []), text, found)
        fatal = {found.match.start() for found in _find_all(text, FATAL_XID_MESSAGES)}
        for found in text.find(_XID):
            xid = int(found.match[1])
            if xid not in FATAL_XIDS and xid not in self.xids and found.match.start() not in fatal:
                self.xids[xid] = self._seen(text, found)
        for found in text.find(rf"collective operation timeout: {_WORK}"):
            if len(self.collectives) < MAX_KEPT:
                number, name = found.match.groups()
                self.collectives[found.line.number] = int(number) if number else None, name
        for found in _find_all(text, CONSEQUENCES):
            self._keep(self.consequences, text, found)
        for found in _find_all(text, _CUDA_ERRORS):
            if "NCCL INFO" not in found.line.body:
                self._keep(self.cuda_errors, text, found)

    def _read_endings(self, text: Text) -> None:
        self.closed.update(int(found.match[1]) for found in _find_all(text, _CLOSED))
        self.gave_up.update(found.line.rank for found in _find_all(text, _GIVING_UP))
        for found in _find_all(text, _CANCELS):
            self.cancelled = self._seen(text, found)
        for found in _find_all(text, _STOPS):
            name = found.match.groupdict().get("signal")
            self.stops.setdefault(_signal(name) if name else None, self._seen(text, found))
        for found in _find_all(text, _EXITS):
            parts = found.match.groupdict()
            code, rank, local, pid = (
                int(value) if (value := parts.get(name)) else None
                for name in ("code", "rank", "local", "pid")
            )
            if rank is not None and local is not None:
                self.first_rank = max(rank - local, 0)
            # The banner comes first, and knows the rank where torchrun's line knows the local one.
            known = pid is not None and any(pid == other.pid for other in self.exits)
            code = -_signal(parts["signal"]) if parts.get("signal") else code
            if code and not known and len(self.exits) < MAX_KEPT:
                if rank is None and local is not None:
                    rank = (self.first_rank or 0) + local
                seen = self._seen(text, found)
                seen = seen._replace(rank=None, text=" ".join(seen.text.split()))
                self.exits.append(Exit(seen, code, rank, pid))
                self.ranks.update(() if rank is None else [rank])

    def _read_tracebacks(self, text: Text) -> set[int]:
        """Returns the lines of those that Python printed and went on from."""
        every = read_tracebacks(text.lines)
        found = [traceback for traceback in every if not traceback.ignored]
        for traceback in found:
            if code := recognising.of_exception(traceback.message, "\n".join(traceback.lines)):
                words = traceback.message[:MAX_QUOTE]
                if len(lines := self.failures.setdefault(code, [])) < MAX_KEPT:
                    lines.append(Seen(self.file, traceback.message_line, traceback.rank, words))
            if traceback.message == "KeyboardInterrupt":
                line = traceback.message_line
                self.cancelled = Seen(self.file, line, traceback.rank, traceback.message)
        known = {(traceback.first.number, traceback.rank) for traceback in self.tracebacks}
        self.tracebacks += [
            traceback
            for traceback in found
            if traceback.message and (traceback.first.number, traceback.rank) not in known
        ]
        # Only the last passage's counts, since the others end where the file goes on.
        cut = (t for t in found if t.frames and not t.message and HEADING in t.first.body)
        self.unfinished = next(cut, None)
        # Of too many, the earliest are those that the job survived.
        size = sum(len(traceback.lines) for traceback in self.tracebacks)
        while size > MAX_TRACEBACK_LINES:
            size -= len(self.tracebacks.pop(0).lines)
        return {traceback.message_line for traceback in every if traceback.ignored}


def _find_all(text: Text, patterns: tuple[str, ...]) -> Iterator[Found]:
    for pattern in patterns:
        yield from text.find(pattern)


def _signal(name: str) -> int:
    if name.isdigit():
        return int(name)
    # The next line's capitals can run into the name.
    return next((int(known) for known in signal.Signals if name.startswith(known.name)), 0)
