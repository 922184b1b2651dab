"""When to name a stall and when to kill it. A false kill costs more than a late one.

| Evidence                                                  | Action                       |
| Proof: a mismatch, a cycle, or a member that has exited   | kill at once                 |
| Idle: nothing that could end the wait shows any activity  | kill at the hang timeout     |
| Busy: something does, or Muster cannot tell               | kill at the busy timeout     |
| Nobody waits; a debugger; a suspended job; stale samples  | never kill                   |
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from muster_analysis.audit import Audit
from muster_analysis.findings import ERROR, WARNING, finding, frames
from muster_analysis.watch import verdicts
from muster_analysis.watch.no_progress import Standstill
from muster_analysis.watch.stalls import Stall, find_stall
from muster_analysis.watch.waits import QUIET_S, Ranks, has_gone, is_fresh, is_waiting
from muster_proto import watch_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobSpec
from muster_proto.specs import BUSY_TIMEOUT_S, HANG_TIMEOUT_S, hang_timeout_s
from muster_proto.util import text
from muster_proto.watch_pb2 import RankObservation

NAME_AFTER_S = 10.0
JOB_IDLE_S = 600.0
# A longer gap between samples means that Muster did not run, and counts as no more than this.
LONGEST_STEP_S = 1.0
MAX_NOTES = 20


@dataclass
class Assessment:
    notes: list[Finding] = field(default_factory=list)
    # The reason to kill the attempt now.
    verdict: Finding | None = None


class Watch:
    """One attempt's stopwatches. Losing them only delays a verdict, so they are not stored."""

    def __init__(self, spec: JobSpec) -> None:
        self._hang_s = hang_timeout_s(spec)
        self._busy_s = spec.busy_timeout_s if spec.HasField("busy_timeout_s") else None
        self._only_warn = spec.only_warn
        self.observed_at = -math.inf
        # When any rank last made progress, which goes on being known while a node is silent.
        self.progress_at = -math.inf
        self._latest: dict[int, int] = {}
        self._progress: dict[int, tuple[int, int]] = {}
        self._frozen: dict[int, float] = {}
        self._waited: dict[int, float] = {}
        self._standstill = Standstill(HANG_TIMEOUT_S if math.isinf(self._hang_s) else self._hang_s)
        self._said: set[tuple[str, str]] = set()
        # The longest recent stall, for when PyTorch's own timeout ends it first.
        self.last_stall: Stall | None = None
        # Whether the next sample may prove a hang, and so should not be put off.
        self.needs_next_sample = False
        self.audit = Audit()

    def observe(self, observations: Sequence[RankObservation], now: float) -> Assessment:
        """Judge one fresh sample of every rank."""
        step = min(max(now - self.observed_at, 0.0), LONGEST_STEP_S)
        self.observed_at = now
        ranks = {rank.rank: rank for rank in observations}
        live = [rank for rank in observations if not has_gone(rank)]
        if _is_paused(live):
            self.pause()
            return Assessment()
        self._count(ranks, step)
        self._standstill.count(live, min(self._frozen[number] for number in ranks))
        stall = find_stall(ranks, self._waited, self._frozen)
        self.needs_next_sample = stall is not None and stall.nearly_proven
        if stall is None:
            return Assessment([*self._standstill.warnings(live), *self._idle_job(live)])
        if self.last_stall is None or len(live) == len(observations):
            self.last_stall = self._longer(stall)
        return self._assess(stall)

    def note_progress(self, observations: Sequence[RankObservation], now: float) -> None:
        latest = {rank.rank: _progress_of(rank) for rank in observations}
        if any(self._latest.get(rank, progress) != progress for rank, progress in latest.items()):
            self.progress_at = now
        self._latest |= latest

    def pause(self) -> None:
        """Start every stopwatch again, as after a time when nothing could be known."""
        self._progress.clear()
        self.needs_next_sample = False

    def all_blocked_for(self, observations: Sequence[RankObservation]) -> float:
        """For how long every remaining rank has waited in communication."""
        live = [r.rank for r in observations if r.state != watch_pb2.PROCESS_STATE_EXITED]
        return min((self._waited.get(number, 0.0) for number in live), default=0.0)

    def _longer(self, stall: Stall) -> Stall:
        """Ranks time out one by one, and what the last of them still see misleads."""
        old = self.last_stall
        fewer = old is not None and set(stall.waits) < set(old.waits) and stall.waited_s >= QUIET_S
        return old if old and fewer else stall

    def _count(self, ranks: Ranks, step: float) -> None:
        waited = {}
        for rank in ranks.values():
            progress = rank.pid, _progress_of(rank)
            moved = self._progress.get(rank.rank) != progress
            self._progress[rank.rank] = progress
            self._frozen[rank.rank] = 0.0 if moved else self._frozen[rank.rank] + step
            if is_waiting(rank, ranks):
                waited[rank.rank] = 0.0 if moved else self._waited.get(rank.rank, -step) + step
        self._waited = waited

    def _assess(self, stall: Stall) -> Assessment:
        timeouts = [wait.timeout_s for waits in stall.waits.values() for wait in waits]
        busy_s = max(BUSY_TIMEOUT_S, *timeouts) if self._busy_s is None else self._busy_s
        busy = stall.idle_s < self._idle_after(stall)
        over = stall.idle_s >= self._hang_s or (busy and stall.waited_s >= busy_s)
        if stall.proven or over:
            if not self._only_warn:
                return Assessment(verdict=verdicts.verdict(stall, ERROR))
            if self._first_time(stall, "over"):
                return Assessment([verdicts.verdict(stall, WARNING)])
        elif stall.idle_s >= NAME_AFTER_S:
            if self._first_time(stall, "idle"):
                limit = self._limit(self._hang_s, "idle", "--hang-timeout")
                return Assessment([verdicts.slow_note(stall, limit)])
        elif (
            stall.idle_s < QUIET_S
            and stall.waited_s >= NAME_AFTER_S
            and self._first_time(stall, "busy")
        ):
            limit = self._limit(busy_s, "waiting", "--busy-timeout")
            return Assessment([verdicts.slow_note(stall, limit)])
        return Assessment()

    def _idle_after(self, stall: Stall) -> float:
        """A rank that has been quiet for this much of the wait no longer counts as busy."""
        return min(NAME_AFTER_S, stall.waited_s / 2)

    def _limit(self, seconds: float, state: str, option: str) -> str:
        if self._only_warn or math.isinf(seconds):
            return "the job is left running"
        return f"the job is killed after {text.duration(seconds)} {state} ({option})"

    def _first_time(self, stall: Stall, kind: str) -> bool:
        """Once for each source line at which ranks wait."""
        places = {frames.at(stall.ranks[number].heartbeat.stack) for number in stall.waits}
        keys = {(kind, place) for place in places}
        if keys <= self._said or sum(k[0] == kind for k in self._said) >= MAX_NOTES:
            return False
        self._said |= keys
        return True

    def _idle_job(self, live: list[RankObservation]) -> list[Finding]:
        idle_s = min((min(r.idle_s, self._frozen[r.rank]) for r in live), default=0)
        if idle_s < JOB_IDLE_S or ("job", "") in self._said:
            return []
        self._said.add(("job", ""))
        summary = f"no rank has shown any activity for {text.duration(idle_s)}"
        return [finding("job-idle", WARNING, summary, stacks=verdicts.stacks(live))]


def _progress_of(rank: RankObservation) -> int:
    return rank.heartbeat.progress + rank.heartbeat.steps


def _is_paused(live: list[RankObservation]) -> bool:
    debugged = any(
        rank.state == watch_pb2.PROCESS_STATE_TRACED
        or (rank.heartbeat.interactive and (is_fresh(rank) or rank.idle_s >= QUIET_S))
        for rank in live
    )
    return debugged or all(rank.state == watch_pb2.PROCESS_STATE_STOPPED for rank in live)
