"""The jobs that have not ended, and the one way to change a job.

A change is committed before anyone can hear of it. If the commit fails, the job is as it was, and
the worker's next report tries again.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from muster_analysis.live.tracker import Tracker
from muster_analysis.watch.hangs import Watch
from muster_coordinator.lifecycle.events import Mark, mark, note_events
from muster_coordinator.scheduling.admission import NotFound
from muster_coordinator.state.changes import Changes
from muster_coordinator.state.environments import Environments
from muster_coordinator.state.node_table import NodeTable
from muster_coordinator.storage.store import Store
from muster_proto import specs
from muster_proto.state_pb2 import Job


@dataclass
class Placed:
    """A job that has nodes."""

    job: Job
    watch: Watch
    live: Tracker
    nodes: list[str] = field(default_factory=list)


class JobTable(dict[str, Job]):
    """By id. A queued job's record has its environment only from its first change on."""

    def __init__(self, store: Store, nodes: NodeTable, changes: Changes) -> None:
        super().__init__()
        self._store, self._nodes, self._changes = store, nodes, changes
        self.placed: dict[str, Placed] = {}
        # Each job's place in the order of submission.
        self.order: dict[str, int] = {}
        self.environments = Environments()
        # Told of each job that is added or changed.
        self.on_change: Callable[[Job], None] = lambda job: None

    def load(self) -> None:
        for order, job in self._store.open_jobs():
            self._admit(job, order)

    def add(
        self,
        jobs: Sequence[Job],
        request_key: str,
        now: float,
        once_numbered: Callable[[], None] = lambda: None,
    ) -> None:
        """All of the jobs, in one commit, or none. Their numbers follow each other."""
        with self._store.transaction():
            orders = [self._store.add_job(job, request_key * (job is jobs[0])) for job in jobs]
            once_numbered()
            events = [event for job in jobs for event in note_events(job, Mark(), now)]
            for job in jobs:
                self._store.save_job(job)
        for job, order in zip(jobs, orders, strict=True):
            self._admit(job, order)
        self._changes.publish(*events)

    def find(self, job_id: str) -> Job:
        """One that has ended, too."""
        job = self.get(job_id) or self._store.job(job_id)
        if job is None:
            raise NotFound(f"there is no job {job_id[:40]}")
        return job

    @contextlib.contextmanager
    def changing(self, now: float, *jobs: Job) -> Iterator[None]:
        """All of the jobs change, in one commit, or none does."""
        for job in jobs:
            self.environments.give_back(job)
        before = [(job, _frozen(job), mark(job)) for job in jobs]
        try:
            yield
            changed = [(job, old) for job, frozen, old in before if _frozen(job) != frozen]
            if not changed:
                return
            events = [e for job, old in changed for e in note_events(job, old, now)]
            with self._store.transaction():
                for job, _ in changed:
                    self._store.save_job(job)
        except BaseException:
            for job, frozen, _ in before:
                job.ParseFromString(frozen)
            raise
        for job, _ in changed:
            self._index(job)
        self._changes.publish(*events)

    def change_each(self, now: float, jobs: Iterable[Job], change: Callable[[Job], None]) -> None:
        """A failure is raised only after every other job has had its turn."""
        failure = None
        for job in list(jobs):
            try:
                with self.changing(now, job):
                    change(job)
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure

    def _admit(self, job: Job, order: int) -> None:
        job = job if job.parts else self.environments.take_from(job)
        self[job.info.id], self.order[job.info.id] = job, order
        self._index(job)

    def _index(self, job: Job) -> None:
        """Bring everything that is derived from a job up to date."""
        job_id = job.info.id
        self._changes.jobs.add(job_id)
        self._changes.needs_scheduling = True
        was = self.placed.pop(job_id, None)
        for name in was.nodes if was else ():
            del self._nodes[name].jobs[job_id]
            self._nodes.touch(name)
        if job.parts:
            names = [share.name for share in job.attempts[-1].nodes]
            watch, live = (was.watch, was.live) if was else (Watch(job.spec), Tracker(job))
            self.placed[job_id] = Placed(job, watch, live, names)
            for name in names:
                self._nodes[name].jobs[job_id] = job
                self._nodes.touch(name)
        elif specs.has_ended(job.info):
            self.pop(job_id, None)
            self.order.pop(job_id, None)
        self.on_change(job)


def _frozen(job: Job) -> bytes:
    return job.SerializeToString(deterministic=True)
