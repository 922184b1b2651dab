"""The coordinator's state: its jobs, its nodes, and what each node should be doing.

Time is passed in, and the only I/O is the store. Every change to a job is committed before anyone
can hear of it; if the commit fails, the job is as it was, and the worker's next report tries again.
"""

import collections
import contextlib
import functools
import shlex
from collections.abc import Callable, Iterator

from muster_analysis.findings import ERROR, frames
from muster_analysis.watch import verdicts
from muster_analysis.watch.hangs import Watch
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import lost_nodes
from muster_coordinator.scheduling import admission, fair_share, scheduler
from muster_coordinator.scheduling.admission import NeverFits, NotFound
from muster_coordinator.scheduling.queue import Queue
from muster_coordinator.state.nodes import LiveNode, is_up, rooms_of
from muster_coordinator.storage.store import Store
from muster_proto import job_pb2, specs
from muster_proto.finding_pb2 import Stack
from muster_proto.job_pb2 import JobInfo, JobSpec
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import SyncRequest, SyncResponse
from muster_proto.state_pb2 import Job, Node, Usage
from muster_proto.util import text

NODE_TIMEOUT_S = 30.0
# A verdict needs samples no older than this from every node.
FRESH_SAMPLE_S = 3.0
JUDGE_EVERY_S = 0.2


class Cluster:
    def __init__(
        self, store: Store, now: float, *, node_timeout_s: float = NODE_TIMEOUT_S, solo_id: str = ""
    ) -> None:
        """With `solo_id` it serves that one job, with no queue."""
        self.store, self._timeout_s, self._solo_id = store, node_timeout_s, solo_id
        self.nodes = {node.name: LiveNode(node, now) for node in store.nodes()}
        # Those that have not ended.
        self.jobs: dict[str, Job] = {}
        # What to wake, for whoever serves this.
        self.changed_jobs: set[str] = set()
        self.changed_nodes: set[str] = set()
        # How jobs have ended, and what has been found, since the coordinator started.
        self.endings: collections.Counter[int] = collections.Counter()
        self.error_codes: collections.Counter[str] = collections.Counter()
        self._usage = Usage.FromString(store.setting("usage") or b"")
        self._usage.at = now
        self._orders: dict[str, int] = {}
        self._queue = Queue(patience_s=lost_nodes.PATIENCE * node_timeout_s)
        self._placed: dict[str, Job] = {}
        self._hosts: dict[str, list[str]] = {}
        self._reasons: dict[str, str] = {}
        self._owned: collections.Counter[str] = collections.Counter()
        self._owned_bytes: collections.Counter[str] = collections.Counter()
        self._sizes: dict[str, int] = {}
        self._watches: dict[str, Watch] = {}
        self._has_gpus = any(node.record.machine.gpus for node in self.nodes.values())
        self.needs_scheduling = True
        for order, job in store.open_jobs():
            self._admit(job, order)

    # Users' requests.

    def submit(self, spec: JobSpec, owner: str, request_key: str, uid: str, now: float) -> str:
        if request_key and (known := self.store.submitted_as(owner, request_key)):
            return known
        if not self._solo_id:
            admission.check(spec, self._owned[owner], self._owned_bytes[owner])
            for other in spec.after:
                self.job(other)
            need = scheduler.need_of(spec, (), self._has_gpus)
            sizes = {
                name: scheduler.Room(name, 0, node.record.machine.gpus)
                for name, node in self.nodes.items()
            }
            if why := scheduler.why_never(need, sizes):
                raise NeverFits(why)
        command = shlex.join(word.decode(errors="replace") for word in spec.command)
        info = JobInfo(id=self._solo_id, owner=owner, priority=spec.priority)
        info.name, info.command = text.printable(spec.name)[:200], text.printable(command)[:2000]
        job = lifecycle.create(info, uid, spec, now, solo=bool(self._solo_id))
        self._admit(job, self.store.add_job(job, request_key))
        return job.info.id

    def job(self, job_id: str) -> Job:
        job = self.jobs.get(job_id) or self.store.job(job_id)
        if job is None:
            raise NotFound(f"there is no job {job_id[:40]}")
        return job

    def reason(self, job_id: str, now: float) -> str:
        """Why a job waits, or goes unwatched. It changes too often to be stored."""
        job = self._placed.get(job_id)
        for share in job.attempts[-1].nodes if job and not job.solo else ():
            if not self.is_up(self.nodes[share.name], now):
                if job and job.attempts[-1].outcome:
                    return f"the job stops when the silent worker on {share.name} returns"
                return f"the worker on {share.name} is silent; the job is left running, unwatched"
        return self._reasons.get(job_id, "")

    @contextlib.contextmanager
    def changing(self, job: Job) -> Iterator[Job]:
        before = job.SerializeToString(deterministic=True)
        try:
            yield job
            if job.SerializeToString(deterministic=True) == before:
                return
            self.store.save_job(job)
        except BaseException:
            job.ParseFromString(before)
            raise
        self._index(job)

    def _change_each(self, jobs: list[Job], change: Callable[[Job], None]) -> None:
        """A failure is raised only after every other job has had its turn."""
        failure = None
        for job in jobs:
            try:
                with self.changing(job):
                    change(job)
            except Exception as error:
                failure = failure or error
        if failure:
            raise failure

    def drain(self, name: str, gpu: int | None, reason: str | None) -> None:
        """No reason means resume."""
        if name not in self.nodes:
            raise NotFound(f"there is no node {name[:80]}")
        record = Node()
        record.CopyFrom(self.nodes[name].record)
        indices = [known.index for known in record.machine.gpus]
        if gpu is not None and gpu not in (*indices, *record.drained_gpus):
            raise NotFound(f"{name} has no GPU {gpu}")
        if reason is not None and gpu is None:
            record.drained = reason
        elif reason is not None and gpu is not None:
            record.drained_gpus[gpu] = reason
        else:
            if gpu is None:
                record.ClearField("drained")
            for index in {*indices, *record.drained_gpus} if gpu is None else {gpu}:
                record.drained_gpus.pop(index, None)
                record.resumes[index] += 1
        self._save_node(record)

    def stacks(self, job: Job) -> list[Stack] | None:
        """The answer to the latest request for stacks, once every node has given it."""
        statuses = self._statuses(job)
        wanted = job.parts[0].assignment.stack_requests
        if statuses is None or not all(s.done or s.stack_requests >= wanted for s in statuses):
            return None
        ranks = [rank for status in statuses for rank in status.ranks]
        dumps = [
            Stack(ranks=[r.rank], label=d.label, frames=d.frames) for r in ranks for d in r.dumps
        ]
        return [*verdicts.stacks(ranks), *frames.grouped(dumps)]

    # Workers' reports.

    def hear(self, name: str, request: SyncRequest, now: float, address: str = "") -> None:
        node = self.nodes.get(name)
        if node:
            # First, so that the coordinator's own full disk does not make the node seem silent.
            self.needs_scheduling |= not self.is_up(node, now)
            node.heard_at = now
        if (
            node is None
            or (request.HasField("machine") and request.machine != node.record.machine)
            or address != node.record.address
        ):
            record = Node()
            record.CopyFrom(node.record if node else Node(name=name))
            record.address = address
            if request.HasField("machine"):
                record.machine.CopyFrom(request.machine)
            self._save_node(record)
            node = self.nodes[name]
        statuses = {status.attempt_id: status for status in request.attempts}
        self.needs_scheduling |= statuses.keys() != node.statuses.keys()
        node.sampled_at = {
            key: node.sampled_at[key]
            if key in node.statuses and node.statuses[key].sample == status.sample
            else now
            for key, status in statuses.items()
        }
        node.statuses, node.heard_at, node.connected = statuses, now, True
        node.beacons.clear()
        self._change_each(
            [job for job in node.jobs.values() if job.attempts[-1].id in statuses],
            lambda job: self._hear_job(node, job, statuses[job.attempts[-1].id], now),
        )
        asked = (job for job in node.jobs.values() if job.parts[0].assignment.stack_requests)
        self.changed_jobs.update(job.info.id for job in asked)

    def disconnect(self, name: str) -> None:
        if name in self.nodes:
            self.nodes[name].connected = False
            self.needs_scheduling = True

    def forget_node(self, name: str) -> None:
        """For a node whose credential was revoked, once no job has a part on it."""
        if not self.nodes[name].jobs:
            self.store.remove_node(name)
            del self.nodes[name]
            self.needs_scheduling = True

    def orders(self, name: str) -> SyncResponse:
        node = self.nodes[name]
        response = SyncResponse(drained_gpus=node.record.drained_gpus, resumes=node.record.resumes)
        for job in node.jobs.values():
            part = job.parts[node.index_in(job)]
            if not part.lost:
                assignment = response.assignments.add()
                assignment.CopyFrom(part.assignment)
                if not assignment.launch.confirmed:  # from then on it is only weight, and secrets
                    assignment.spec.CopyFrom(job.spec)
                    assignment.spec.gpus.CopyFrom(job.granted)
        return response

    def is_up(self, node: LiveNode, now: float) -> bool:
        return is_up(node, now, self._timeout_s)

    # Time.

    def pass_time(self, now: float) -> None:
        fair_share.charge(self._usage, fair_share.gpus_in_use(self._placed.values()), now)

        def is_silent(job: Job) -> bool:
            return not job.solo and any(self._is_silent(n, now) for n in self._hosts[job.info.id])

        def age(job: Job) -> None:
            lifecycle.pass_time(job, now)
            if is_silent(job):
                self._weigh_silence(job, now)

        placed = self._placed.values()
        self._change_each(
            [j for j in placed if j.spec.HasField("time_limit_s") or is_silent(j)], age
        )

    def excuse(self, gap_s: float) -> None:
        """The coordinator stood still for this long, so the nodes' silence is not their own."""
        for node in self.nodes.values():
            node.heard_at += gap_s
        solo = [job for job in self._placed.values() if job.solo]
        self._change_each(solo, lambda job: lifecycle.discount(job, gap_s))

    def silent_parts(self, now: float) -> Iterator[tuple[LiveNode, str, int]]:
        """Each node, attempt id and port whose beacon is worth calling."""
        for node in self.nodes.values():
            for job in node.jobs.values() if now - node.heard_at >= self._timeout_s / 2 else ():
                if lifecycle.is_launching(job):
                    yield node, job.attempts[-1].id, job.parts[node.index_in(job)].beacon_port

    def save_usage(self) -> None:
        self.store.save_setting("usage", self._usage.SerializeToString())

    def schedule(self, now: float) -> None:
        self.needs_scheduling = False
        if not self._queue.entries:
            return
        rooms = rooms_of(self.nodes, now, self._timeout_s)
        sorting = self._queue.sort_out(rooms, functools.cache(self._info), now)
        for job, state, cause in sorting.refused:
            with self.changing(job):
                lifecycle.refuse(job, state, cause, now)
        for job in sorting.in_place:
            self._start_in_place(job, now)
        in_use = fair_share.gpus_in_use(self._placed.values())
        starts, reasons = scheduler.schedule(
            sorting.ready, list(rooms.values()), in_use, self._usage.gpu_seconds, now
        )
        reasons |= sorting.reasons
        self.changed_jobs |= {key for key, why in reasons.items() if self._reasons.get(key) != why}
        self._reasons = reasons
        for start in starts:
            with self.changing(self.jobs[start.id]) as job:
                lifecycle.begin_attempt(
                    job, [self.nodes[n].record for n in start.nodes], start.granted, now
                )

    def _start_in_place(self, job: Job, now: float) -> None:
        """A job that needs no placing: it has the one node, or looks again at those it ran on."""
        names = list(self.nodes) if job.solo else [node.name for node in job.attempts[-1].nodes]
        if not names or now < job.not_before:
            return
        with self.changing(job):
            if all(name in self.nodes for name in names):
                nodes = [self.nodes[name].record for name in names]
                lifecycle.begin_attempt(job, nodes, job.spec.gpus if job.solo else job.granted, now)
            else:  # a node has left the cluster, and there is nothing to look at
                lifecycle.end(job, job.attempts[-1].outcome, now)

    def _info(self, job_id: str) -> JobInfo | None:
        job = self.jobs.get(job_id) or self.store.job(job_id)
        return job.info if job else None

    def _hear_job(self, node: LiveNode, job: Job, status: AttemptStatus, now: float) -> None:
        index, watch = node.index_in(job), self._watches[job.info.id]
        if status.HasField("machine") and not job.solo:
            node.offer(status.machine, job, scheduler.need_of(job.spec, (), self._has_gpus))
        lifecycle.hear(job, index, status, watch, now)
        sampled = node.sampled_at[status.attempt_id] == now and status.sample
        if not (sampled and lifecycle.is_launching(job)):
            return
        watch.note_progress(status.ranks, now)
        statuses = self._statuses(job)
        ages = [
            0
            if part.HasField("answer")
            else now - self.nodes[share.name].sampled_at.get(status.attempt_id, 0)
            for part, share in zip(job.parts, job.attempts[-1].nodes, strict=True)
        ]
        if statuses is None or max(ages) > FRESH_SAMPLE_S:
            watch.pause()
        elif job.HasField("verdict") or now - watch.observed_at >= JUDGE_EVERY_S:
            lifecycle.judge(job, statuses, watch, now)

    def _statuses(self, job: Job) -> list[AttemptStatus] | None:
        """Every node's latest word on the launch, or None if one has given none."""
        statuses = []
        for index, (part, share) in enumerate(zip(job.parts, job.attempts[-1].nodes, strict=True)):
            status = self.nodes[share.name].statuses.get(job.attempts[-1].id)
            if part.HasField("answer"):
                status = part.answer
            elif status is None or not lifecycle.answers(job, index, status):
                return None
            statuses.append(status)
        return statuses

    def _is_silent(self, name: str, now: float) -> bool:
        return now - self.nodes[name].heard_at >= self._timeout_s

    def _weigh_silence(self, job: Job, now: float) -> None:
        if not lifecycle.is_launching(job):
            lifecycle.requeue(job, now)
            return
        attempt, watch = job.attempts[-1], self._watches[job.info.id]
        for index, share in enumerate(attempt.nodes):
            node = self.nodes[share.name]
            if not job.parts or job.parts[index].lost or job.parts[index].HasField("answer"):
                continue
            why = lost_nodes.reason_to_give_up(
                silent_s=now - node.heard_at,
                timeout_s=self._timeout_s,
                beacon=node.beacons.get(attempt.id),
                peers_progress=len(job.parts) > 1 and now - watch.progress_at < self._timeout_s / 2,
                stopping=bool(attempt.outcome),
                forced=attempt.outcome == job_pb2.JOB_STATE_CANCELLED
                and not job.parts[index].assignment.stop.grace_s,
                can_restart_elsewhere=attempt.number <= job.spec.max_restarts
                and self._fits_without_the_silent(job, now),
                wedged_s=specs.wedged_timeout_s(job.spec),
            )
            if why:
                lifecycle.lose_node(job, index, why, watch, now)

    def _fits_without_the_silent(self, job: Job, now: float) -> bool:
        need = scheduler.need_of(job.spec, job.excluded, self._has_gpus)
        rooms = rooms_of(self.nodes, now, self._timeout_s).values()
        return len(scheduler.capable(need, (room for room in rooms if room.open))) >= need.min_nodes

    # Bookkeeping.

    def _save_node(self, record: Node) -> None:
        self.store.save_node(record)
        self.nodes.setdefault(record.name, LiveNode(record, 0)).record = record
        self._touch(record.name)
        self.needs_scheduling = True
        if record.machine.gpus and not self._has_gpus:
            self._has_gpus = True
            for job_id in list(self._queue.entries):
                self._index(self.jobs[job_id])

    def _touch(self, name: str) -> None:
        self.nodes[name].known_room = None
        self.changed_nodes.add(name)

    def _admit(self, job: Job, order: int) -> None:
        job_id, owner = job.info.id, job.info.owner
        self.jobs[job_id], self._orders[job_id], self._sizes[job_id] = (
            job,
            order,
            job.spec.ByteSize(),
        )
        self._owned[owner] += 1
        self._owned_bytes[owner] += self._sizes[job_id]
        self._index(job)

    def _index(self, job: Job) -> None:
        """Bring everything that is derived from a job up to date."""
        job_id = job.info.id
        self.changed_jobs.add(job_id)
        self.needs_scheduling = True
        self._queue.remove(job_id)
        self._reasons.pop(job_id, None)
        self._placed.pop(job_id, None)
        watch, left = self._watches.pop(job_id, None), self._hosts.pop(job_id, [])
        for name in left:
            del self.nodes[name].jobs[job_id]
            self._touch(name)
        if job.parts:
            self._placed[job_id], self._watches[job_id] = job, watch or Watch(job.spec)
            self._hosts[job_id] = [share.name for share in job.attempts[-1].nodes]
            for name in self._hosts[job_id]:
                self.nodes[name].jobs[job_id] = job
                self._touch(name)
        elif not specs.has_ended(job.info):
            self._queue.add(job, self._orders[job_id], self._has_gpus)
        elif self.jobs.pop(job_id, None):
            del self._orders[job_id]
            self._owned[job.info.owner] -= 1
            self._owned_bytes[job.info.owner] -= self._sizes.pop(job_id)
            self.endings[job.info.state] += 1
            self.error_codes.update({f.code for f in job.findings if f.severity == ERROR})
