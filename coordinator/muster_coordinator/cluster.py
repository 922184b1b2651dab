"""The coordinator's state: its jobs, its nodes, and what each node should be doing."""

import shlex
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from muster_coordinator import frames, lifecycle
from muster_coordinator.watch import verdicts
from muster_coordinator.watch.hangs import Watch
from muster_proto import job_pb2, text
from muster_proto.finding_pb2 import Stack
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Assignment, AttemptStatus, Job
from muster_proto.service_pb2 import SyncRequest


@dataclass
class Node:
    simulated: bool
    statuses: dict[str, AttemptStatus] = field(default_factory=dict)


class Cluster:
    def __init__(self, next_id: Callable[[], str]) -> None:
        self.jobs: dict[str, Job] = {}
        self._next_id = next_id
        self._nodes: dict[str, Node] = {}
        self._watches: dict[str, Watch] = {}

    def submit(self, spec: JobSpec, now: float) -> Job:
        command = shlex.join(word.decode(errors="replace") for word in spec.command)
        job = lifecycle.create(
            self._next_id(), uuid.uuid4().hex, spec, text.printable(command), now
        )
        self.jobs[job.info.id] = job
        self._place(now)
        return job

    def hear(self, request: SyncRequest, now: float) -> None:
        statuses = {status.attempt_id: status for status in request.attempts}
        self._nodes[request.node] = Node(request.simulated, statuses)
        for job in self._on(request.node):
            if status := statuses.get(job.attempts[-1].id):
                lifecycle.hear(job, status, self._watches[job.info.id], now)
        self._place(now)

    def pass_time(self, now: float) -> None:
        for job in self.jobs.values():
            lifecycle.pass_time(job, now)

    def assignments(self, node: str) -> list[Assignment]:
        result = []
        for job in self._on(node):
            result.append(Assignment(spec=job.spec))
            result[-1].MergeFrom(job.assignments[0])
        return result

    def stacks(self, job: Job, request: int) -> list[Stack] | None:
        """The answer to a request for stacks, once the worker has given it."""
        attempt = job.attempts[-1]
        status = self._nodes[attempt.nodes[0].name].statuses.get(attempt.id)
        if status is None or status.stack_requests < request:
            return None
        dumps = [
            Stack(ranks=[rank.rank], label=dump.label, frames=dump.frames)
            for rank in status.ranks
            for dump in rank.dumps
        ]
        return [*verdicts.stacks(status.ranks), *frames.grouped(dumps)]

    def _on(self, node: str) -> list[Job]:
        active = (job for job in self.jobs.values() if job.assignments)
        return [job for job in active if job.attempts[-1].nodes[0].name == node]

    def _place(self, now: float) -> None:
        for name, node in self._nodes.items():
            for job in self.jobs.values():
                if job.info.state == job_pb2.JOB_STATE_QUEUED:
                    self._watches[job.info.id] = Watch(job.spec)
                    lifecycle.begin_attempt(job, name, node.simulated, now)
