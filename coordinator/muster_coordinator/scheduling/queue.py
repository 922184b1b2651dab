"""The queued jobs, and which of them the scheduler gets to see."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from muster_analysis.findings import ERROR, finding
from muster_coordinator.scheduling.needs import Need, Waiting, need_of
from muster_proto import job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobInfo, JobState
from muster_proto.state_pb2 import Job

# Each time, the job then failed to launch. After so many it waits like any other.
MAX_PROMISES = 3
# Of jobs that are alike, a pass reads so many more than can start. One keeps room, the next finds
# that its owner's limit is spoken for, and the last has the reason that all behind it have.
READ_BEYOND = 3


@dataclass
class Sorting:
    ready: list[Waiting] = field(default_factory=list)
    # By kind: the id of the last ready job that a pass reads, and those that it need not.
    unread: dict[Waiting, tuple[str, list[Waiting]]] = field(default_factory=dict)
    # They look for the cause of their end, on the nodes that they ran on.
    post_mortems: list[Job] = field(default_factory=list)
    refused: list[tuple[Job, JobState.ValueType, Finding]] = field(default_factory=list)
    # Why each of the rest waits, by id.
    reasons: dict[str, str] = field(default_factory=dict)


class Queue:
    def __init__(self, patience_s: float) -> None:
        """A job that has stopped fitting waits for `patience_s` before it is refused."""
        self.entries: dict[str, Waiting] = {}
        self._patience_s = patience_s
        self._jobs: dict[str, Job] = {}
        # Jobs that room alone may not start. Only their records are read in each pass.
        self._conditional: set[str] = set()
        # All the others, oldest first among those that are alike.
        self._kinds: dict[Waiting, list[Waiting]] = {}
        self._unfit_since: dict[Need, float] = {}

    def add(self, job: Job, order: int, cluster_has_gpus: bool) -> None:
        job_id = job.info.id
        entry = self.entries[job_id] = _entry(job, order, cluster_has_gpus)
        self._jobs[job_id] = job
        put_off = job.spec.after or job.not_before or job.info.held_by
        if put_off or job.post_mortem or job.promised_nodes:
            self._conditional.add(job_id)
        else:
            bisect.insort(self._kinds.setdefault(_kind(entry), []), entry, key=_order)

    def remove(self, job_id: str) -> None:
        if (entry := self.entries.pop(job_id, None)) and job_id not in self._conditional:
            alike = self._kinds[kind := _kind(entry)]
            del alike[bisect.bisect_left(alike, entry.order, key=_order)]
            if not alike:
                del self._kinds[kind]
        self._jobs.pop(job_id, None)
        self._conditional.discard(job_id)

    def kind_of(self, job_id: str) -> Waiting | None:
        """None unless the job waits only for its turn."""
        entry = None if job_id in self._conditional else self.entries.get(job_id)
        return entry and _kind(entry)

    def sort_out(
        self,
        why_never: Callable[[Need], str | None],
        most_starts: Callable[[Waiting], int],
        info_of: Callable[[str], JobInfo | None],
        now: float,
    ) -> Sorting:
        sorting, special = Sorting(), [self.entries[job_id] for job_id in self._conditional]
        needs = {entry.need for entry in (*self._kinds, *special)}
        unfit = {need: why for need in needs if (why := why_never(need))}
        self._unfit_since = {need: self._unfit_since.get(need, now) for need in unfit}
        for kind, alike in self._kinds.items():
            if kind.need in unfit:
                special += alike
                continue
            count = most_starts(kind) + READ_BEYOND
            sorting.ready += alike[:count]
            if len(alike) > count:
                sorting.unread[kind] = alike[count - 1].id, alike[count:]
        # Oldest first, so that one pass cancels a whole chain of jobs that wait for each other.
        ended: dict[str, JobInfo] = {}

        def look_up(other: str) -> JobInfo | None:
            queued = self._jobs.get(other)  # in a long chain most are, and need no reading
            return ended.get(other) or (queued.info if queued else info_of(other))

        for entry in sorted(special, key=_order):
            job_id = entry.id
            job, why = self._jobs[job_id], unfit.get(entry.need)
            pending, failed = _dependency(job, look_up)
            if job.post_mortem:
                sorting.post_mortems += [job] if now >= job.not_before else []
            elif failed:
                cause = finding("dependency-failed", ERROR, pending)
                sorting.refused.append((job, job_pb2.JOB_STATE_CANCELLED, cause))
                ended[job_id] = JobInfo(state=job_pb2.JOB_STATE_CANCELLED)
            elif job.info.held_by:
                sorting.reasons[job_id] = f"held by {job.info.held_by}"
            elif why and self._is_hopeless(entry.need, now):
                cause = finding("never-fits", ERROR, why)
                sorting.refused.append((job, job_pb2.JOB_STATE_REJECTED, cause))
                ended[job_id] = JobInfo(state=job_pb2.JOB_STATE_REJECTED)
            elif why:
                sorting.reasons[job_id] = f"waiting for a node to join or recover: {why}"
            elif pending or now < job.not_before:
                retry = "waiting to try again, after a GPU or a node turned out not to be available"
                sorting.reasons[job_id] = pending or retry
            else:
                sorting.ready.append(entry)
        return sorting

    def _is_hopeless(self, need: Need, now: float) -> bool:
        # Nodes join one by one, and a driver can load after its worker. Neither may empty the
        # queue. But a node that has tried this job and failed will not change its mind.
        return bool(need.excluded) or now - self._unfit_since[need] >= self._patience_s


def _kind(entry: Waiting) -> Waiting:
    """Equal for jobs of which none can start before an older one."""
    return entry._replace(id="", order=0, queued_at=0)


def _order(entry: Waiting) -> int:
    return entry.order


def _entry(job: Job, order: int, cluster_has_gpus: bool) -> Waiting:
    spec = job.spec
    return Waiting(
        job.info.id,
        job.info.owner,
        spec.priority,
        order,
        job.queued_at,
        need_of(spec, job.excluded, cluster_has_gpus),
        spec.time_limit_s - job.ran_s if spec.HasField("time_limit_s") else math.inf,
        job.info.sweep,
        spec.preemptible,
        spec.purpose == job_pb2.PURPOSE_RUN and job.promises < MAX_PROMISES,
    )


def _dependency(job: Job, info_of: Callable[[str], JobInfo | None]) -> tuple[str, bool]:
    """Why the job cannot start yet, if it cannot, and whether that is for good."""
    pending = ""
    for other_id in job.spec.after:
        other = info_of(other_id)
        name = f"{'sweep' if other and other.counts else 'job'} {other_id}"
        if other and not specs.has_ended(other):
            pending = f"waiting for {name} to succeed"
        elif other and other.state != job_pb2.JOB_STATE_SUCCEEDED:
            state = word(job_pb2.JobState, other.state)
            return f"{name}, which had to succeed first, ended as {state}", True
    return pending, False
