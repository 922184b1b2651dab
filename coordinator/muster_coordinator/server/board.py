"""The answers to Look. Each part is worked out once for all who ask at about the same time."""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from muster_analysis.live import nodes as live_nodes
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.server.coordinator import Coordinator
from muster_coordinator.state import nodes
from muster_proto import job_pb2
from muster_proto.job_pb2 import JobInfo
from muster_proto.live_pb2 import LiveJob, LiveNode, LookRequest, LookResponse
from muster_proto.state_pb2 import Job

T = TypeVar("T")

# A part is kept for this many times as long as it took to work out, so that a small lab is always
# shown as it is, and a large one costs a bounded share of a core.
KEEP_FACTOR = 50
# But no longer than this.
JOBS_S, NODES_S, QUEUE_S = 0.3, 3.0, 5.0
# From asking workers for readings until they have come.
READINGS_DUE_S = 3.0


class _Kept(Generic[T]):
    def __init__(self, make: Callable[[float], T], longest_s: float, now: Callable[[], float]):
        self._make, self._longest_s, self._now, self._until = make, longest_s, now, -math.inf

    def __call__(self) -> T:
        if (began := self._now()) >= self._until:
            self._value = self._make(began)
            self._until = began + min((self._now() - began) * KEEP_FACTOR, self._longest_s)
        return self._value


class _Row(NamedTuple):
    owner: str
    # For those who may read the job, and for everyone else.
    whole: LiveJob
    public: LiveJob


class Board:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._cluster = coordinator, coordinator.cluster
        now = self._now = coordinator.now
        self._placed = _Kept(self._placed_rows, JOBS_S, now)
        self._queue = _Kept(self._queue_rows, QUEUE_S, now)
        self._nodes = _Kept(self._live_nodes, NODES_S, now)
        # By name: each node's inventory as shown, and the record and jobs that it was made from.
        self._inventories: dict[str, tuple[object, LiveNode]] = {}

    def look(self, request: LookRequest, user: Identity) -> LookResponse:
        cluster, now = self._cluster, self._now()
        response = LookResponse(user=user.name, admin=user.admin)
        response.queued = len(cluster.jobs) - len(cluster.jobs.placed)
        placed = self._placed()
        waiting = [
            r for key, r in self._queue().items() if key in cluster.jobs and key not in placed
        ]
        response.jobs.extend(
            row.whole if user.may_read(row.owner) else row.public
            for row in (*placed.values(), *waiting)
        )
        for live in response.jobs if request.ranks else ():
            if (one := cluster.jobs.placed.get(live.info.id)) and user.may_read(live.info.owner):
                live.ranks.extend(one.live.ranks(now))
        if request.nodes:
            cluster.nodes.want_readings(now)
            response.nodes.extend(self._nodes())
            since = (cluster.nodes.readings_wanted or (now,))[0]
            response.readings_awaited = now - since < READINGS_DUE_S and any(
                node.connected and node.record.machine.gpus and node.read_at < since
                for node in cluster.nodes.values()
            )
        return response

    def look_at(self, job: Job, user: Identity) -> LookResponse:
        now = self._now()
        live = self._live_job(job, now)
        if placed := self._cluster.jobs.placed.get(job.info.id):
            live.ranks.extend(placed.live.ranks(now))
            live.progress.recent_losses.extend(placed.live.recent_losses())
            live.progress.ClearField("metrics")
            live.progress.metrics.extend(placed.live.metrics.curves)
        elif row := self._queue().get(job.info.id):
            live = row.whole
        return LookResponse(jobs=[live], user=user.name, admin=user.admin)

    def info_for(self, user: Identity | None, info: JobInfo) -> JobInfo:
        """It changes `info`. With no user, to what anyone may know."""
        if not (user and user.may_read(info.owner)):
            info.name = info.command = info.cause = info.activity = ""
            info.ClearField("last")
            info.ClearField("parameters")
        self._coordinator.explain(info)
        return info

    def _placed_rows(self, now: float) -> dict[str, _Row]:
        jobs = self._cluster.jobs
        newest_first = sorted(jobs.placed, key=jobs.order.__getitem__, reverse=True)
        return {job_id: self._row(jobs[job_id], now) for job_id in newest_first}

    def _queue_rows(self, now: float) -> dict[str, _Row]:
        starts = self._cluster.queue_head(now)
        return {key: self._row(self._cluster.jobs[key], now, at) for key, at in starts.items()}

    def _row(self, job: Job, now: float, start_at: float | None = None) -> _Row:
        whole = self._live_job(job, now)
        public = LiveJob(info=job.info, time_left_s=_time_left_s(job, now))
        self.info_for(None, public.info)
        if start_at is not None:
            whole.expected_start_at = public.expected_start_at = start_at
        return _Row(job.info.owner, whole, public)

    def _live_job(self, job: Job, now: float) -> LiveJob:
        live = LiveJob(info=job.info, time_left_s=_time_left_s(job, now))
        self._coordinator.explain(live.info)
        if newest := next((f for f in reversed(job.findings) if f.code != "simulated"), None):
            live.finding.CopyFrom(live_nodes.first_line(newest))
        placed = self._cluster.jobs.placed.get(job.info.id)
        if placed and job.info.state == job_pb2.JOB_STATE_RUNNING:
            live.progress.CopyFrom(placed.live.progress(now))
        return live

    def _live_nodes(self, now: float) -> list[LiveNode]:
        table = self._cluster.nodes
        self._inventories = {name: self._inventory(table[name]) for name in sorted(table)}
        return [
            _with_readings(inventory, table[name], table.is_up(name, now), now)
            for name, (_, inventory) in self._inventories.items()
        ]

    def _inventory(self, node: nodes.LiveNode) -> tuple[object, LiveNode]:
        node.room(up=True)
        known = self._inventories.get(node.name)
        if known and known[0] is node.known_room:
            return known
        machine = node.machine()
        # A run's worker sends no inventory, so its job's survey stands in.
        for job in () if machine.gpus else node.jobs.values():
            machine = node.share_of(job).machine
        return node.known_room, live_nodes.of_machine(node.name, machine)


def _with_readings(inventory: LiveNode, node: nodes.LiveNode, up: bool, now: float) -> LiveNode:
    live = LiveNode()
    live.CopyFrom(inventory)
    live.state, live.reason = node.state(up, now)
    gpus = {gpu.index: gpu for gpu in live.gpus}
    is_fresh = now - node.read_at < live_nodes.STALE_S
    for reading in node.readings if is_fresh or not up else ():
        if gpu := gpus.get(reading.index):
            live_nodes.add_reading(gpu, reading, now - node.read_at)
            live_nodes.set_processes(gpu, reading.holders)
    for job in node.jobs.values():
        attempt_id = job.attempts[-1].id
        status = None if is_fresh else node.statuses.get(attempt_id)
        for reading in status.gpus if status else ():
            if gpu := gpus.get(reading.index):
                live_nodes.add_reading(gpu, reading, now - node.sampled_at[attempt_id])
        tenants = [live_nodes.Tenant(job.info.id, job.info.owner)]
        for index in gpus.keys() & node.share_of(job).gpus:
            live_nodes.add_tenants(gpus[index], tenants)
    for gpu in live.gpus if live.reason else ():
        gpu.free = False
    return live


def _time_left_s(job: Job, now: float) -> float | None:
    limited = job.spec.HasField("time_limit_s") and math.isfinite(job.spec.time_limit_s)
    if not limited or job.info.state != job_pb2.JOB_STATE_RUNNING:
        return None
    return max(job.spec.time_limit_s - job.ran_s - (now - job.attempts[-1].launched_at), 0)
