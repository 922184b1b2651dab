"""The sweeps: adding one with all of its jobs, and how many more of those may start."""

import collections
from collections.abc import Callable, Sequence

from muster_analysis.live.tracker import last_figures
from muster_analysis.report.ranking import member_of
from muster_coordinator.scheduling import sweeps
from muster_coordinator.scheduling.admission import NotFound
from muster_coordinator.scheduling.scheduler import Gate
from muster_coordinator.state.changes import Changes
from muster_coordinator.state.job_table import JobTable
from muster_coordinator.storage.store import Store
from muster_coordinator.storage.sweeps import Sweeps
from muster_proto import job_pb2, specs
from muster_proto.contract_json import SCHEMA
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobInfo, Report
from muster_proto.state_pb2 import Job, Sweep
from muster_proto.util import text


class SweepTable:
    def __init__(self, store: Store, jobs: JobTable, changes: Changes) -> None:
        self.stored, self._jobs, self._changes = Sweeps(store), jobs, changes
        # For each sweep that has not ended: its jobs that have not.
        self.open: dict[str, set[str]] = {}
        # For some of those: its --max-running, and why it is held. Both follow from the store.
        self._known: dict[str, tuple[int, Finding | None]] = {}
        # Told when a sweep ends, or is held.
        self.on_news: Callable[[str], None] = lambda sweep_id: None

    def add(self, sweep: Sweep, members: Sequence[Job], request_key: str, now: float) -> None:
        """In one commit, so that there is the whole sweep or none of it."""

        def name_after_first() -> None:
            sweep.info.id = f"s{members[0].info.id}"
            self.stored.save(sweep)
            for job in members:
                job.info.sweep = sweep.info.id

        self._jobs.add(members, request_key, now, name_after_first)

    def hear(self, job: Job) -> None:
        """Of each job that is added or changed."""
        if not (sweep_id := job.info.sweep):
            return
        self._changes.jobs.add(sweep_id)
        if not specs.has_ended(job.info):
            self.open.setdefault(sweep_id, set()).add(job.info.id)
        elif job.info.id in self.open.get(sweep_id, ()):
            self.open[sweep_id].remove(job.info.id)
            self._known.pop(sweep_id, None)
            if not self.open[sweep_id]:
                del self.open[sweep_id]
                self.on_news(sweep_id)

    def find(self, sweep_id: str) -> Sweep:
        if (sweep := self.stored.get(sweep_id)) is None:
            raise NotFound(f"there is no sweep {sweep_id}")
        return sweep

    def release(self, sweep: Sweep) -> None:
        sweep.released = True
        self.stored.save(sweep)
        self._known.pop(sweep.info.id, None)
        self._changes.jobs.add(sweep.info.id)
        self._changes.needs_scheduling = True

    def hold_of(self, sweep_id: str) -> Finding | None:
        """Why its queued jobs do not start, if it has any."""
        waiting = any(job not in self._jobs.placed for job in self.open.get(sweep_id, ()))
        return self._limits(sweep_id)[1] if waiting else None

    def gates(self) -> dict[str, Gate]:
        """Anyone may read their reasons, so those say nothing of a crash."""
        running = collections.Counter(one.job.info.sweep for one in self._jobs.placed.values())
        gates = {}
        for sweep_id in self.open:
            most, hold = self._limits(sweep_id)
            if hold:
                gates[sweep_id] = Gate(0, _held(sweep_id))
            elif most:
                why = f"waiting its turn: sweep {sweep_id} runs {text.counted(most, 'job')} at once"
                gates[sweep_id] = Gate(most - running[sweep_id], why)
        return gates

    def info(self, sweep_id: str) -> JobInfo | None:
        sweep = self.stored.get(sweep_id)
        return sweep and self._summary(sweep, self.stored.members(sweep_id))

    def report(self, sweep_id: str) -> Report:
        sweep, members = self.find(sweep_id), self.stored.members(sweep_id)
        hold = self.hold_of(sweep_id)
        report = Report(schema=SCHEMA, job=self._summary(sweep, members), findings=hold and [hold])
        report.sweep.max_running = sweep.grid.max_running
        for info in members:
            if (placed := self._jobs.placed.get(info.id)) and placed.job.attempts:
                info.last.CopyFrom(last_figures(placed.job.attempts[-1]))
            report.sweep.jobs.append(member_of(info))
        return report

    def _summary(self, sweep: Sweep, members: Sequence[JobInfo]) -> JobInfo:
        info = sweeps.summary(sweep.info, members)
        if self.hold_of(info.id):
            info.activity, info.activity_kind = _held(info.id), job_pb2.ACTIVITY_KIND_SWEEP_HELD
        return info

    def _limits(self, sweep_id: str) -> tuple[int, Finding | None]:
        if sweep_id not in self._known:
            sweep = self.find(sweep_id)
            failed = [] if sweep.released else sweeps.first_failures(self.stored.members(sweep_id))
            hold = sweeps.common_crash(sweep_id, list(map(self._jobs.find, failed)))
            self._known[sweep_id] = sweep.grid.max_running, hold
            if hold:
                self.on_news(sweep_id)
        return self._known[sweep_id]


def _held(sweep_id: str) -> str:
    return f"held: the first {sweeps.FIRST} jobs of sweep {sweep_id} crashed in the same way"
