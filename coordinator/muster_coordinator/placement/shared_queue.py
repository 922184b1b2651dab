"""A cluster's queue: many users' jobs, on whichever nodes have room."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import lost_nodes, queued
from muster_coordinator.scheduling import (
    accounts,
    admission,
    fair_share,
    forecast,
    limits,
    scheduler,
)
from muster_coordinator.scheduling.needs import need_of
from muster_coordinator.scheduling.policy import LabPolicy
from muster_coordinator.scheduling.preemption import Eviction
from muster_coordinator.scheduling.queue import Queue, Sorting
from muster_coordinator.scheduling.rooms import Room, capable
from muster_coordinator.scheduling.standings import Standings
from muster_coordinator.state import worker_sync
from muster_coordinator.state.cluster import NODE_TIMEOUT_S, Cluster, describe
from muster_coordinator.state.ledger import Ledger
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.state.sweep_table import SweepTable
from muster_coordinator.storage.snapshots import Snapshots
from muster_coordinator.storage.store import Store
from muster_proto import job_pb2, specs, sweeps
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import JobInfo, JobSpec, Report
from muster_proto.service_pb2 import SubmitSweepRequest, SyncRequest, SyncResponse
from muster_proto.sharing_pb2 import Limits, LimitTable
from muster_proto.state_pb2 import Job, NodeRules, Sweep, Usage

QUEUE_HEAD = 50


class SharedQueue(Cluster):
    def __init__(self, store: Store, now: float, node_timeout_s: float = NODE_TIMEOUT_S) -> None:
        super().__init__(store, now, node_timeout_s)
        self._usage = Usage.FromString(store.setting("usage") or b"")
        self._usage.at = now
        self._queue = Queue(patience_s=lost_nodes.PATIENCE * node_timeout_s)
        self._quotas: dict[str, admission.Quota] = collections.defaultdict(admission.Quota)
        self._standings = Standings(Sorting(), {}, (), {}, {})
        self._in_use = fair_share.InUse()
        self.sweeps, self.snapshots = SweepTable(store, self.jobs, self.changes), Snapshots(store)
        self.limits, self.ledger = (
            LimitTable.FromString(store.setting("limits") or b""),
            Ledger(store),
        )
        # The queued jobs for which others were preempted.
        self._promised: set[str] = set()
        self.jobs.on_change = self._index
        self.jobs.load()

    def admit(self, spec: JobSpec, owner: str) -> tuple[str, NodeRules]:
        admission.check(spec, self._quotas[owner])
        for other in spec.after:
            (self.sweeps if sweeps.is_sweep(other) else self.jobs).find(other)
        if spec.code.snapshot and not self.snapshots.has(owner, spec.code.snapshot):
            raise admission.NotFound(
                "the snapshot is no longer kept; `muster rerun --current-code` takes a new one"
            )
        need, capacity = need_of(spec, (), self.nodes.have_gpus), self.nodes.capacity
        if why := capacity.why_never(need):
            raise admission.NeverFits(why)
        limits.enforce(limits.of(self.limits, owner), spec, need, list(capacity.rooms.values()))
        return "", NodeRules()

    def submit(self, spec: JobSpec, owner: str, request_key: str, uid: str, now: float) -> str:
        was_settled, count = not self.changes.needs_scheduling, len(self.jobs)
        job_id = super().submit(spec, owner, request_key, uid, now)
        # A new job behind many that are like it is no reason for a pass.
        if was_settled and len(self.jobs) > count and (kind := self._queue.kind_of(job_id)):
            joined = self._standings.join(self._queue.entries[job_id], kind)
            self.changes.needs_scheduling = not joined
        return job_id

    def set_limits(self, user: str, given: Limits, clear: Sequence[str] = ()) -> None:
        table = limits.changed(self.limits, user, given, clear)
        self.store.save_setting("limits", table.SerializeToString())
        self.limits, self.changes.needs_scheduling = table, True

    def submit_sweep(
        self, request: SubmitSweepRequest, owner: str, request_key: str, uid: str, now: float
    ) -> str:
        if request_key and (known := self.store.submitted_as(owner, request_key)):
            return known
        spec, grid = request.spec, request.grid
        _, rules = self.admit(spec, owner)
        template = sweeps.Template(spec, request.variables)
        admission.check_sweep(spec, template, grid, self._quotas[owner])
        members = []
        for place in grid.only or range(sweeps.size(grid.parameters)):
            member = template.member(values := sweeps.combination(grid.parameters, place))
            info = describe(member, owner)
            info.parameters.update(values)
            members.append(lifecycle.create(info, f"{uid}.{place}", member, rules, now))
        sweep = Sweep(info=describe(spec, owner), grid=grid)
        sweep.info.submitted_at = now
        self.sweeps.add(sweep, members, request_key, now)
        return sweep.info.id

    def report(self, job_id: str) -> Report:
        return self.sweeps.report(job_id) if sweeps.is_sweep(job_id) else super().report(job_id)

    def add_note(self, job_id: str, note: Finding, now: float) -> None:
        """A sweep's goes to its first job."""
        super().add_note(job_id.removeprefix("s"), note, now)

    def info_of(self, job_id: str) -> JobInfo | None:
        """A copy, of a job's or a sweep's."""
        return (self.sweeps if sweeps.is_sweep(job_id) else self.store).info(job_id)

    def place(self, now: float) -> None:
        if not self._queue.entries:
            self._standings = Standings(Sorting(), {}, (), {}, {})
            return
        rooms = self.nodes.rooms(now)
        sorting = self._queue.sort_out(
            self.nodes.capacity.why_never,
            scheduler.most_starts(rooms.values()),
            functools.cache(self.info_of),
            now,
        )
        with self.jobs.changing(now, *(job for job, _, _ in sorting.refused)):
            for job, state, cause in sorting.refused:
                lifecycle.refuse(job, state, cause, now)
        for job in sorting.post_mortems:
            with self.jobs.changing(now, job):
                self._look_for_cause(job, self.nodes, now)
        gates, usage = self.sweeps.gates(), dict(self._usage.gpu_seconds)
        in_use = dict(self._in_use.by_owner)
        policy = self._policy(rooms, now)
        starts, reasons = scheduler.schedule(
            sorting.ready,
            list(rooms.values()),
            in_use,
            usage,
            now,
            gates,
            policy if policy.matters else None,
        )
        shut = (self.sweeps.open[key] for key in gates if gates[key].places <= 0)
        was = self._standings.read
        self._standings = Standings(sorting, reasons, policy.barred.union(*shut), in_use, usage)
        # Whoever follows a job that was not read looks again soon enough.
        self.changes.jobs |= {k for k, why in self._standings.read.items() if was.get(k) != why}
        with self.jobs.changing(now, *(self.jobs[start.id] for start in starts)):
            for start in starts:
                self._begin_on(self.jobs[start.id], start.nodes, start.granted, now)
        for eviction in policy.evictions:
            self._evict(eviction, now)

    def explain(self, info: JobInfo, now: float) -> None:
        if info.id in self._queue.entries and (standing := self._standings.of(info.id)):
            info.queue_place, info.activity = standing
        placed = self.jobs.placed.get(info.id)
        down = [name for name in placed.nodes if not self.nodes.is_up(name, now)] if placed else []
        if placed and down:
            info.activity_kind = job_pb2.ACTIVITY_KIND_WORKER_SILENT
            info.activity = (
                f"the job stops when the silent worker on {down[0]} returns"
                if placed.job.attempts[-1].outcome
                else f"the worker on {down[0]} is silent; the job is left running, unwatched"
            )

    def queue_head(self, now: float) -> dict[str, float | None]:
        head = dict(itertools.islice(self._standings.in_turn(), QUEUE_HEAD))
        ready = [self._queue.entries[job_id] for job_id, only_room in head.items() if only_room]
        starts = forecast.expected_starts(ready, list(self.nodes.rooms(now).values()), now)
        return {job_id: starts.get(job_id) for job_id in head}

    def orders(self, name: str) -> SyncResponse:
        orders = super().orders(name)
        orders.wants_readings = self.nodes.readings_wanted is not None
        node = self.nodes[name]
        node.told_gaps = worker_sync.report_gaps(self.nodes)
        urgent = any(self.jobs.placed[job_id].watch.needs_next_sample for job_id in node.jobs)
        if node.told_gaps and not urgent:
            orders.gaps.CopyFrom(node.told_gaps)
        return orders

    def hear(self, name: str, request: SyncRequest, now: float, address: str = "") -> None:
        had_gpus = self.nodes.have_gpus
        try:
            super().hear(name, request, now, address)
            # Each learns of new gaps as it is heard, since telling all at once would be a pause.
            if self.nodes[name].told_gaps != worker_sync.report_gaps(self.nodes):
                self.changes.nodes.add(name)
        finally:
            # A job that did not say how many GPUs it wants now wants one.
            for job_id in list(self._queue.entries) if self.nodes.have_gpus != had_gpus else ():
                self._index(self.jobs[job_id])

    def pass_time(self, now: float) -> None:
        fair_share.charge(self._usage, self._in_use.by_owner, now)
        super().pass_time(now)
        silent = {
            job_id: job
            for name, node in self.nodes.items()
            if self.nodes.is_silent(name, now)
            for job_id, job in node.jobs.items()
        }
        self.jobs.change_each(now, silent.values(), lambda job: self._weigh_silence(job, now))
        idle = {
            job_id: seconds
            for job_id, placed in self.jobs.placed.items()
            if (placed.job.idle_warned_at or worker_sync.may_be_idle(placed, self.nodes))
            and (seconds := worker_sync.gpus_idle_s(placed, self.nodes, now)) is not None
            and (seconds or placed.job.idle_warned_at)
        }

        def weigh(job: Job) -> None:
            timeout_s = limits.of(self.limits, job.info.owner).idle_timeout_s
            lifecycle.weigh_idleness(job, idle[job.info.id], timeout_s, now)

        self.jobs.change_each(now, (self.jobs[job_id] for job_id in idle), weigh)

    def silent_parts(self, now: float) -> Iterator[tuple[LiveNode, str, int]]:
        """Each node, attempt id and port whose beacon is worth calling."""
        for node in self.nodes.values():
            for job in (
                node.jobs.values() if now - node.heard_at >= self.nodes.timeout_s / 2 else ()
            ):
                if lifecycle.is_launching(job):
                    yield node, job.attempts[-1].id, job.parts[node.index_in(job)].beacon_port

    def save_usage(self) -> None:
        self.store.save_setting("usage", self._usage.SerializeToString())

    def _policy(self, rooms: Mapping[str, Room], now: float) -> LabPolicy:
        for job in (self.jobs[job_id] for job_id in sorted(self._promised)):
            for name in job.promised_nodes if now < job.promised_until else ():
                if name in rooms and name not in job.excluded:
                    rooms[name].promised += (self._queue.entries[job.info.id],)
        limited = limits.bounds_gpus(self.limits)
        jobs = [p.job for p in self.jobs.placed.values() if limited and not p.job.post_mortem]
        held = ((job.info.owner, self._holding(job, rooms)) for job in jobs)
        every = list(rooms.values())
        return LabPolicy(limits.Allowance(self.limits, held, every), every, now)

    def _holding(self, job: Job, rooms: Mapping[str, Room]) -> limits.Holding:
        spec, attempt = job.spec, job.attempts[-1]
        # Until preflight has picked its GPUs, it counts as the most that it may get.
        most: float = job.granted.max
        if spec.gpu_share_bytes:
            most = limits.weight(need_of(spec, (), True), rooms[attempt.nodes[0].name])
        gpus = sum(accounts.gpus_of(node) or most for node in attempt.nodes)
        return limits.Holding(job.info.id, gpus, spec.preemptible, spec.priority, attempt.began_at)

    def _evict(self, eviction: Eviction, now: float) -> None:
        job, victims = self.jobs[eviction.id], [self.jobs[key] for key in eviction.victims]
        with self.jobs.changing(now, job, *victims):
            for victim in victims:
                lifecycle.preempt(victim, job.info, now)
            queued.promise(job, eviction.nodes, victims, now)

    def _hear_job(self, job: Job, node: LiveNode, now: float) -> None:
        if (status := node.statuses[job.attempts[-1].id]).HasField("machine"):
            node.offer(status.machine, job, need_of(job.spec, (), self.nodes.have_gpus))
        placed = self.jobs.placed[job.info.id]
        was_urgent = placed.watch.needs_next_sample
        super()._hear_job(job, node, now)
        if placed.watch.needs_next_sample != was_urgent:
            self.changes.nodes.update(placed.nodes)

    def _index(self, job: Job) -> None:
        self._quotas[job.info.owner].count(job, self.jobs.environments.size_of(job))
        self._in_use.count(job)
        self._queue.remove(job.info.id)
        self._promised.discard(job.info.id)
        self._standings.forget(job.info.id)
        if not job.parts and not specs.has_ended(job.info):
            self._queue.add(job, self.jobs.order[job.info.id], self.nodes.have_gpus)
            if job.promised_nodes:
                self._promised.add(job.info.id)
        self.sweeps.hear(job)

    def _weigh_silence(self, job: Job, now: float) -> None:
        if not lifecycle.is_launching(job):
            lifecycle.requeue(job, now)
            return
        attempt, placed = job.attempts[-1], self.jobs.placed[job.info.id]
        recent = now - placed.watch.progress_at < self.nodes.timeout_s / 2
        for index, name in enumerate(placed.nodes):
            if not job.parts or job.parts[index].lost or job.parts[index].HasField("answer"):
                continue
            why = lost_nodes.reason_to_give_up(
                silent_s=now - self.nodes[name].heard_at,
                timeout_s=self.nodes.timeout_s,
                beacon=self.nodes[name].beacons.get(attempt.id),
                peers_progress=len(job.parts) > 1 and recent,
                stopping=bool(attempt.outcome),
                forced=attempt.outcome == job_pb2.JOB_STATE_CANCELLED
                and not job.parts[index].assignment.stop.grace_s,
                can_restart_elsewhere=lifecycle.may_restart(job) and self._fits_elsewhere(job, now),
                wedged_s=specs.wedged_timeout_s(job.spec),
            )
            if why:
                lifecycle.lose_node(job, index, why, placed.watch, now)

    def _fits_elsewhere(self, job: Job, now: float) -> bool:
        need = need_of(job.spec, job.excluded, self.nodes.have_gpus)
        rooms = (room for room in self.nodes.rooms(now).values() if room.open)
        return len(capable(need, rooms)) >= need.min_nodes
