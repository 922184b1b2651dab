"""The real queue with model nodes and no faults, in which time skips to whatever happens next."""

import itertools
import math

from model_worker import ModelNode
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling.accounts import Tally
from muster_coordinator.storage.store import Store
from muster_proto import job_pb2
from muster_proto.job_pb2 import GpuRequest, JobSpec


class ModelLab:
    """A job that is preempted resumes, and loses `resume_s`."""

    def __init__(self, *sizes, store=None, resume_s=0):
        self.now, self.numbers, self.resume_s = 1000.0, itertools.count(1), resume_s
        self.nodes = {f"n{i}": ModelNode(f"n{i}", size, self) for i, size in enumerate(sizes)}
        self.store, self.tests = store or Store(), []
        self.restart()

    def restart(self):
        self.cluster = SharedQueue(self.store, self.now, node_timeout_s=math.inf)
        for name, node in self.nodes.items():
            self.cluster.hear(name, node.report(with_machine=True), self.now)

    def submit(self, gpus=1, seconds=10_000, owner="ann", code=0, **fields):
        low, high = gpus if isinstance(gpus, tuple) else (gpus, gpus)
        spec = JobSpec(name=f"{seconds} {code}", gpus=GpuRequest(min=low, max=high), **fields)
        spec.python, spec.workdir, spec.command[:] = "/python", b"/", [b"train.py"]
        job_id = self.cluster.submit(spec, owner, "", f"u{next(self.numbers)}", self.now)
        return self.cluster.jobs[job_id]

    def start(self, *arguments, **fields):
        """Submit a job, and let it come as far as it can."""
        job = self.submit(*arguments, **fields)
        self.run(20)
        return job

    def run(self, seconds):
        until = self.now + seconds
        while self.now < until:
            busy = self._second()
            shims = (shim for node in self.nodes.values() for shim in node.running())
            times = [shim.saved_at or shim.ends_at for shim in shims]
            times += [
                job.not_before for job in self.cluster.jobs.values() if job.not_before > self.now
            ]
            self.now = self.now + 1 if busy else max(min([until, *times]), self.now + 1)

    def why(self, job):
        self.cluster.explain(info := job_pb2.JobInfo(id=job.info.id), self.now)
        return info.activity

    def accounts(self, since=0, day_starts=()):
        tally = Tally(since, day_starts)
        for page in self.cluster.ledger.pages(self.cluster.jobs.values(), since, self.now):
            tally.add(page)
        return tally.result()

    def _second(self):
        """Whether anything happened."""
        cluster, changes = self.cluster, self.cluster.changes
        cluster.pass_time(self.now)
        if changes.needs_scheduling or self.now % 2 == 0:
            cluster.schedule(self.now)
        ordered, changes.nodes = changes.nodes, set()
        for name, node in self.nodes.items():
            due = any((shim.saved_at or shim.ends_at) <= self.now for shim in node.running())
            if name in ordered or due:
                node.hear(cluster.orders(name))
                node.tick(self.now)
                cluster.hear(name, node.report(with_machine=True), self.now)
        return bool(changes.nodes or changes.needs_scheduling)

    # What the nodes ask of the world.

    def listens(self, contact):
        return True

    def push(self, name, assignment, taken, lines):
        return lines

    def tested(self, node, gpus):
        self.tests.append((node.name, *gpus))

    def started(self, name, assignment):
        job = self.cluster.jobs[assignment.job_id]
        seconds, code = map(int, job.spec.name.split())
        if preemptions := sum(attempt.HasField("preempted_by") for attempt in job.attempts):
            left = seconds - int(job.info.ran_s) + preemptions * self.resume_s
            assignment.spec.name = f"{max(left, 1)} {code}"
