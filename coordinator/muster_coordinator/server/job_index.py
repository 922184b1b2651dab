"""Finding jobs by owner, state and name, which the database keeps inside each job's message."""

from typing import NamedTuple

from muster_coordinator.auth.credentials import Identity
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.storage.store import KEPT_JOBS
from muster_proto.contract_json import word
from muster_proto.event_pb2 import Event
from muster_proto.job_pb2 import JobInfo, JobState
from muster_proto.live_pb2 import SearchRequest

_STATES = {word(JobState, state): state for state in JobState.values()}


class _Entry(NamedTuple):
    submitted_at: float
    owner: str
    state: int
    name: str


class JobIndex:
    """It is read from the store at the first search, and then follows the events."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # By id, oldest first.
        self._entries: dict[str, _Entry] | None = None
        cluster.changes.subscribers.append(self._hear)

    def search(self, request: SearchRequest, user: Identity, limit: int) -> list[JobInfo]:
        if self._entries is None:
            self._entries = {info.id: _entry(info) for info in self._cluster.store.infos()}
        owner, states, name = request.owner, set(request.states), request.name.casefold()
        before = request.before if request.HasField("before") else float("inf")
        found = []
        for job_id, entry in reversed(self._entries.items()):
            if (
                name in entry.name
                and (not owner or owner == entry.owner)
                and (not states or entry.state in states)
                and entry.submitted_at < before
                and (not name or user.may_read(entry.owner))
                and (info := self._cluster.store.info(job_id))
            ):
                found.append(info)
                if len(found) == limit:
                    break
        return found

    def _hear(self, event: Event) -> None:
        if self._entries is None or not event.job_id:
            return
        # A job that has just ended has left the table, and its last event says how.
        if job := self._cluster.jobs.get(event.job_id):
            self._entries[event.job_id] = _entry(job.info)
        elif (entry := self._entries.get(event.job_id)) and event.outcome:
            self._entries[event.job_id] = entry._replace(state=_STATES[event.outcome])
        if len(self._entries) > 2 * (KEPT_JOBS + len(self._cluster.jobs)):
            self._entries = None  # most of them are of jobs that the store has dropped


def _entry(info: JobInfo) -> _Entry:
    return _Entry(info.submitted_at, info.owner, info.state, info.name.casefold())
