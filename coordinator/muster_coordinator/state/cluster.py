"""The coordinator's state: its jobs, its nodes, and the strategy that brings them together.

Time is passed in, and the only I/O is the store.
"""

import abc
import shlex
from collections.abc import Container

from muster_analysis.report.contents import report_of
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle.records import record
from muster_coordinator.state import worker_sync
from muster_coordinator.state.changes import Changes
from muster_coordinator.state.job_table import JobTable
from muster_coordinator.state.node_table import NodeTable
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.storage.store import Store
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import GpuRequest, JobInfo, JobSpec, Report
from muster_proto.service_pb2 import SyncRequest, SyncResponse
from muster_proto.state_pb2 import Job, NodeRules
from muster_proto.util import text

NODE_TIMEOUT_S = 30.0


class Cluster(abc.ABC):
    """All that a run on one node, a run on several and the service share.

    Each subclass is one way of placing jobs, chosen when the coordinator starts.
    """

    def __init__(self, store: Store, now: float, node_timeout_s: float = NODE_TIMEOUT_S) -> None:
        self.store, self.changes = store, Changes()
        self.nodes = NodeTable(store, self.changes, node_timeout_s, now)
        self.jobs = JobTable(store, self.nodes, self.changes)

    @abc.abstractmethod
    def admit(self, spec: JobSpec, owner: str) -> tuple[str, NodeRules]:
        """The job's id, or nothing for the next number, and its rules. Raises Refused."""

    @abc.abstractmethod
    def place(self, now: float) -> None:
        """Begin the attempts that can begin, and end the jobs that never can."""

    def explain(self, info: JobInfo, now: float) -> None:  # noqa: B027
        """Add why a job waits or goes unwatched, which changes too often to be stored."""

    def queue_head(self, now: float) -> dict[str, float | None]:
        """The ids of the next jobs to get their turn, each with its expected start."""
        return {job_id: None for job_id in self.jobs if job_id not in self.jobs.placed}

    def submit(self, spec: JobSpec, owner: str, request_key: str, uid: str, now: float) -> str:
        if request_key and (known := self.store.submitted_as(owner, request_key)):
            return known
        job_id, rules = self.admit(spec, owner)
        job = lifecycle.create(describe(spec, owner, job_id), uid, spec, rules, now)
        self.jobs.add([job], request_key, now)
        return job.info.id

    def add_note(self, job_id: str, note: Finding, now: float) -> None:
        """To a job that has ended, too."""
        with self.jobs.changing(now, job := self.jobs.find(job_id)):
            record(job, [note])

    def report(self, job_id: str) -> Report:
        return report_of(self.jobs.find(job_id))

    def schedule(self, now: float) -> None:
        self.changes.needs_scheduling = False
        self.place(now)

    def hear(self, name: str, request: SyncRequest, now: float, address: str = "") -> None:
        node = self.nodes.hear(name, request, address, now)
        reported = (job for job in node.jobs.values() if job.attempts[-1].id in node.statuses)
        self.jobs.change_each(now, reported, lambda job: self._hear_job(job, node, now))
        asked = (job for job in node.jobs.values() if job.parts[0].assignment.stack_requests)
        self.changes.jobs.update(job.info.id for job in asked)

    def orders(self, name: str) -> SyncResponse:
        return worker_sync.orders(self.nodes[name])

    def pass_time(self, now: float) -> None:
        self.nodes.pass_time(now)
        overdue = (p.job for p in self.jobs.placed.values() if lifecycle.is_overdue(p.job, now))
        self.jobs.change_each(now, overdue, lambda job: lifecycle.pass_time(job, now))

    def excuse(self, gap_s: float, now: float) -> None:
        """The coordinator stood still for this long, so the nodes' silence is not their own."""
        self.nodes.excuse(gap_s)

    def _hear_job(self, job: Job, node: LiveNode, now: float) -> None:
        worker_sync.hear(self.jobs.placed[job.info.id], node, self.nodes, now)

    def _begin_on(self, job: Job, names: list[str], granted: GpuRequest, now: float) -> None:
        lifecycle.begin_attempt(job, [self.nodes[name].record for name in names], granted, now)

    def _look_for_cause(self, job: Job, present: Container[str], now: float) -> None:
        """After the last attempt, on the nodes that it ran on, unless one has left."""
        names = [node.name for node in job.attempts[-1].nodes]
        if all(name in present for name in names):
            self._begin_on(job, names, job.granted, now)
        else:
            lifecycle.end(job, job.attempts[-1].outcome, now)


def describe(spec: JobSpec, owner: str, job_id: str = "") -> JobInfo:
    command = shlex.join(word.decode(errors="replace") for word in spec.command)
    info = JobInfo(id=job_id, owner=owner, priority=spec.priority)
    info.name, info.command = text.printable(spec.name)[:200], text.printable(command)[:2000]
    return info
