"""A whole cluster in one thread: the real coordinator's state machines, model nodes, and faults.

A seed decides everything, so `python tests/simulation.py SEED` replays a failure, with its story.
The rules are checked after each step, and once the faults cease every job must end.
Three seeds in four also have limits, shared GPUs and preemption, and two of those have cores,
memory and idle GPUs as well. Their rules are in `sharing_rules`.
"""

import collections
import contextlib
import itertools
import random
import sys
from dataclasses import dataclass, field

from model_worker import FATAL_XID, OUTGROWS, OVER_MEMORY, USES, ModelNode
from muster_coordinator import lifecycle
from muster_coordinator.lifecycle import queued
from muster_coordinator.lifecycle.lost_nodes import Beacon
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.scheduling.admission import NeverFits, OverLimit
from muster_coordinator.storage.logs import Logs
from muster_coordinator.storage.store import Store, StoreError
from muster_proto import job_pb2, specs
from muster_proto.job_pb2 import GpuRequest, JobSpec
from muster_proto.service_pb2 import PushLogsRequest
from muster_proto.sharing_pb2 import Limits
from sharing_rules import HOST_BYTES, SharingRules, Violation, check_cards, check_host, host_share

NODE_TIMEOUT_S = 4.0
STORM_S = 40
CALM_S = 600
FAULTS = (
    "crash_coordinator", "crash_worker", "reboot", "partition", "hang_up", "fill_disk", "cancel",
    "drain", "intrude", "protect_disk", "fail_writes", "fill_node",
)  # fmt: skip
SHARING_FAULTS = ("hold", "prioritise", "book")
IDLE_TIMEOUTS_S = (5, 12)


class FailingDisk:
    """For a Database. `full` fails what takes room, `read_only` any write, `flaky()` some."""

    full = read_only = False
    flaky = staticmethod(bool)

    def rows(self, query, *values):
        if self.full or self.read_only or self.flaky is not bool:
            grows = query.startswith(("COMMIT", "UPDATE jobs SET ended", "INSERT OR"))
            writes = not query.startswith(("SELECT", "ROLLBACK"))
            if (self.full and grows) or (writes and (self.read_only or self.flaky())):
                raise StoreError("the disk fails")
        return super().rows(query, *values)


class FillingStore(FailingDisk, Store):
    pass


class FillingLogs(FailingDisk, Logs):
    pass


@dataclass
class Connection:
    """One Sync call. Each direction keeps its order."""

    up: collections.deque = field(default_factory=collections.deque)
    down: collections.deque = field(default_factory=collections.deque)
    # What each end sent last, and an inventory that the coordinator has not recorded yet.
    machine: object = None
    orders: object = None
    unrecorded: object = None
    heard: bool = False


class Simulation:
    def __init__(self, seed):
        self.random, self.now, self.story = random.Random(seed), 1000.0, []
        self.numbers = itertools.count(1)
        sizes = [self.random.choice((2, 2, 4)) for _ in range(self.random.randint(2, 3))]
        self.nodes = {f"n{i}": ModelNode(f"n{i}", size, self) for i, size in enumerate(sizes)}
        self.nodes["n0"].prepares_together = seed % 5 != 0
        self.store, self.logs = FillingStore(), FillingLogs()
        self.cluster = SharedQueue(self.store, self.now, node_timeout_s=NODE_TIMEOUT_S)
        self.connections, self.cut_off, self.repairs = {}, set(), []
        # Each schedule has its own few kinds of fault, which finds more than all kinds at once.
        self.faults = self.random.sample(FAULTS, self.random.randint(1, 5))
        self.fault_rate = self.random.choice((0.1, 0.3, 0.6))
        self.noise = self.random.choice((0, 0.1, 0.3))
        self.sizes = {}
        self.unsent, self.acknowledged, self.starts = {}, {}, collections.Counter()
        self.specs, self.ended = {}, {}
        self.is_shared, self.has_hosts, limits = seed % 4 != 2, seed % 4 in (0, 3), Limits()
        if self.is_shared:
            pick = self.random.choice
            limits = Limits(max_gpus=pick((None, 1, 2, 4)), max_time_s=pick((None, None, 20)))
            self.cluster.set_limits("", limits)
            self.faults += self.random.sample(SHARING_FAULTS, self.random.randint(0, 2))
        if self.has_hosts:
            self._equip_hosts(limits)
        self.rules = SharingRules(limits)
        self.read = self.rules.read

    def _equip_hosts(self, limits):
        for node in self.nodes.values():
            node.hardware.isolation.memory_bytes, node.reads_gpus = HOST_BYTES, True
            node.hardware.isolation.split_by_gpu = self.random.random() < 0.4
            node.inventory = node.look()
        if timeout_s := self.random.choice((None, *IDLE_TIMEOUTS_S)):
            limits.idle_timeout_s = timeout_s
            self.cluster.set_limits("", limits)
            self.faults += ["retime"] * self.random.randint(0, 1)

    def run(self):
        with contextlib.closing(self.store), contextlib.closing(self.logs):
            for _ in range(STORM_S):
                if len(self.specs) < 5 + 4 * self.is_shared and self.random.random() < 0.3:
                    self._want_job()
                if self.random.random() < self.fault_rate:
                    getattr(self, f"_{self.random.choice(self.faults)}")(self._any(self.nodes))
                self._step()
            self.noise = 0
            for _ in range(CALM_S):
                self._step()
                busy = any(node.shims or node.runners for node in self.nodes.values())
                if not (self.repairs or self.unsent or self.cluster.jobs or busy):
                    return self._check_endings()
            reasons = {key: reason(self.cluster, key, self.now) for key in self.cluster.jobs}
            raise Violation(f"jobs never ended: {reasons}")

    # What the nodes ask of the world.

    def listens(self, contact):
        return any(r.port == contact.port for r in self.nodes[contact.node].runners.values())

    def push(self, name, assignment, taken, lines):
        """Returns how many of an attempt's lines the coordinator has now."""
        if not self.cluster or name in self.cut_off:
            return taken
        request = PushLogsRequest(job_id=assignment.job_id, attempt_id=assignment.attempt_id)
        request.start.offset, request.end.offset = taken, lines
        for line in range(taken, lines):
            request.chunks.add(data=f"{assignment.attempt_id} {name} {line}".encode())
        try:
            return self.logs.append(name, request).offset
        except StoreError:
            return taken

    def tested(self, node, gpus):
        if any(shim.gpus & set(gpus) for shim in node.running()):
            raise Violation(f"a GPU of {node.name} was tested while a job used it")

    def started(self, name, assignment):
        self._note(f"{name} starts {assignment.attempt_id}")
        self.starts[name, assignment.attempt_id] += 1
        self.sizes[assignment.attempt_id] = assignment.nodes
        if self.starts[name, assignment.attempt_id] > 1:
            raise Violation(f"{assignment.attempt_id} was started twice on {name}")
        for other in assignment.spec.after:
            if self.store.job(other).info.state != job_pb2.JOB_STATE_SUCCEEDED:
                raise Violation(f"job {assignment.job_id} started before job {other} succeeded")

    # One second.

    def _step(self):
        self.now += 1
        due = [repair for at, repair in self.repairs if at <= self.now]
        self.repairs = [entry for entry in self.repairs if entry[0] > self.now]
        for repair in due:
            repair()
        if self.cluster:
            self._submit()
            self._keep_time()
        for node in self.nodes.values():
            node.tick(self.now)
            if self.cluster and node.working and node.name not in self.cut_off:
                self._exchange(node, self.connections.setdefault(node.name, Connection()))
        self._check()

    def _keep_time(self):
        cluster = self.cluster
        for live, attempt_id, port in cluster.silent_parts(self.now):
            node = self.nodes[live.name]
            if not (port and node.powered) or node.name in self.cut_off:
                live.beacons[attempt_id] = Beacon.UNREACHABLE
            else:
                alive = any(s.assignment.attempt_id == attempt_id for s in node.running())
                live.beacons[attempt_id] = Beacon.ALIVE if alive else Beacon.REFUSED
        with contextlib.suppress(StoreError):
            self.rules.pass_time(cluster, self.now)
        if cluster.changes.needs_scheduling or self.now % 2 == 0:
            with contextlib.suppress(StoreError):
                self.rules.schedule(cluster, self.now)

    def _exchange(self, node, call):
        if self.now % 5 == 0:
            node.inventory = node.look()
        call.up.append(node.report(with_machine=call.machine != node.inventory))
        call.machine = node.inventory
        for request in self._arrivals(call.up, may_lose=lambda r: not r.HasField("machine")):
            if call.unrecorded and not request.HasField("machine"):
                request.machine.CopyFrom(call.unrecorded)
            try:
                self.cluster.hear(node.name, request, self.now)
                call.heard, call.unrecorded = True, None
            except StoreError:
                call.unrecorded = request.machine if request.HasField("machine") else None
                call.heard = node.name in self.cluster.nodes
        if call.heard and (call.orders is None or node.name in self.cluster.changes.nodes):
            self.cluster.changes.nodes.discard(node.name)
            call.orders = self.cluster.orders(node.name)
            call.down.append(call.orders)
        # The last orders can be lost only with their connection.
        for response in self._arrivals(call.down, may_lose=lambda _: bool(call.down)):
            node.hear(response)

    def _arrivals(self, queue, may_lose):
        while queue and not self._chance():
            message = queue.popleft()
            if self._chance():
                queue.appendleft(type(message).FromString(message.SerializeToString()))
            if not (self._chance() and may_lose(message)):
                yield message

    # Users.

    def _want_job(self):
        pick = self.random.choice
        low, high = pick(((0, 0), (1, 1), (1, 1), (2, 2), (1, 4)))
        spec = JobSpec(
            name=f"{pick((1, 3, 12))} {pick((0, 0, 0, 1, FATAL_XID))}",
            command=[b"train.py"],
            python="/python",
            workdir=b"/",
            gpus=GpuRequest(min=low, max=high),
            min_nodes=pick((1, 1, 2)),
            max_restarts=pick((0, 0, 1, 2)),
            priority=pick((0, 0, 1)),
            share_gpus=pick((False, False, True)),
            time_limit_s=pick((None, None, None, 6)),
        )
        if self.is_shared:
            self._want_to_share(spec)
        if self.has_hosts:
            self._want_a_host(spec)
        if self.acknowledged and self.random.random() < 0.2:
            spec.after.append(self.acknowledged[self._any(self.acknowledged)])
        key = f"key{next(self.numbers)}"
        self.specs[key], self.unsent[key] = spec, pick(("a", "b"))

    def _want_to_share(self, spec):
        pick = self.random.choice
        spec.preemptible = pick((False, True))
        spec.priority = pick((0, 0, 0, 1) if spec.preemptible else (0, 1, 2))
        if spec.preemptible:
            spec.name = f"{pick((12, 25))} {spec.name.split()[1]}"
        if spec.gpus.max == 1 and pick((False, True, True)):
            spec.gpu_share_bytes, spec.min_nodes, spec.share_gpus = (
                pick((5, 11, 15)) << 30,
                1,
                False,
            )
            spec.name = pick((spec.name, spec.name, f"12 {OUTGROWS}"))

    def _want_a_host(self, spec):
        pick = self.random.choice
        spec.cpus, spec.memory_bytes = pick((0, 0, 0, 2, 5, 8)), pick((0, 0, 0, 10, 30, 60)) << 30
        if self.random.random() < 0.1:
            spec.name = f"3 {OVER_MEMORY}"
        elif spec.gpus.min and self.random.random() < 0.4:
            spec.command.append(pick(list(USES)))
            # Only the idle timeout can end this one in time.
            endless = spec.command[-1] == b"idle" and self.rules.limits.idle_timeout_s
            spec.name = f"{10 * CALM_S if endless else 16} {spec.name.split()[1]}"

    def _submit(self):
        for key, owner in list(self.unsent.items()):
            try:
                uid = f"u{next(self.numbers)}"
                job_id = self.cluster.submit(self.specs[key], owner, key, uid, self.now)
            except StoreError:
                continue
            except (NeverFits, OverLimit):
                del self.unsent[key]
                continue
            if self.acknowledged.setdefault(key, job_id) != job_id:
                raise Violation(f"a retried submission made a second job, {job_id}")
            if not self._chance():  # or the answer is lost
                del self.unsent[key]

    # Faults. Each is repaired after a while.

    def _crash_coordinator(self, _):
        def start():
            self.cluster = SharedQueue(self.store, self.now, node_timeout_s=NODE_TIMEOUT_S)

        if self.cluster:
            self.cluster, self.connections = None, {}
            self._until(start, "the coordinator crashes")

    def _crash_worker(self, name):
        if (node := self.nodes[name]).working:
            node.crash_worker()
            self._hang_up(name)
            self._until(node.start_worker, f"the worker on {name} crashes")

    def _reboot(self, name):
        if (node := self.nodes[name]).working:
            node.power_off()
            self.connections.pop(name, None)
            self._until(node.start_worker, f"{name} loses power")
            if self.random.random() < 0.3:
                node.has_driver = False
                self._until(lambda: setattr(node, "has_driver", True), "its driver loads late")

    def _partition(self, name):
        self.cut_off.add(name)
        self._until(lambda: self.cut_off.discard(name), f"{name} is cut off")

    def _hang_up(self, name):
        if self.connections.pop(name, None):
            self.cluster.nodes.disconnect(name)

    def _fill_disk(self, _):
        self._break_disk("full", True, False)

    def _protect_disk(self, _):
        self._break_disk("read_only", True, False)

    def _fail_writes(self, _):
        self._break_disk("flaky", lambda: self.random.random() < 0.3, bool)

    def _break_disk(self, fault, broken, mended):
        def become(value):
            for database in (self.store, self.logs):
                setattr(database, fault, value)

        become(broken)
        self._until(lambda: become(mended), f"the coordinator's disk is {fault}")

    def _fill_node(self, name):
        (node := self.nodes[name]).is_full = True
        self._until(lambda: setattr(node, "is_full", False), f"the disk of {name} is full")

    def _cancel(self, _):
        if self.cluster and self.cluster.jobs:
            job = self.cluster.jobs[self._any(self.cluster.jobs)]
            self._note(f"job {job.info.id} is cancelled")
            with contextlib.suppress(StoreError), self.cluster.jobs.changing(self.now, job):
                lifecycle.cancel(job, None, self.now)

    def _hold(self, _):
        def release():
            with contextlib.suppress(StoreError):
                if self.cluster:
                    return self._change(job_id, queued.release)
            return self.repairs.append((self.now + 1, release))

        if job_id := self._any_queued():
            with contextlib.suppress(StoreError):
                self._change(job_id, lambda job: queued.hold(job, "root", admin=True))
                self._until(release, f"job {job_id} is held")

    def _prioritise(self, _):
        if job_id := self._any_queued():
            self._note(f"job {job_id} gets priority {(priority := self.random.randint(-1, 3))}")
            with contextlib.suppress(StoreError):
                self._change(job_id, lambda job: queued.prioritise(job, priority))

    def _retime(self, _):
        if self.cluster:
            self._note(f"the idle timeout is {(seconds := self._any(IDLE_TIMEOUTS_S))} s")
            with contextlib.suppress(StoreError):
                self.cluster.set_limits("", Limits(idle_timeout_s=seconds))

    def _book(self, _):
        if self.cluster:
            with contextlib.suppress(StoreError):
                self.cluster.ledger.book()

    def _any_queued(self):
        ids = (
            [key for key, job in self.cluster.jobs.items() if not job.parts] if self.cluster else []
        )
        return ids and self._any(ids)

    def _change(self, job_id, change):
        if job := self.cluster.jobs.get(job_id):
            with self.cluster.jobs.changing(self.now, job):
                change(job)

    def _drain(self, name):
        def resume():
            with contextlib.suppress(StoreError):
                if self.cluster:
                    return self.cluster.nodes.resume(name, None, self.now)
            return self.repairs.append((self.now + 1, resume))

        if self.cluster and name in self.cluster.nodes:
            gpus = [gpu.index for gpu in self.cluster.nodes[name].record.machine.gpus]
            gpu = self.random.choice([None, *gpus])
            with contextlib.suppress(StoreError):
                self.cluster.nodes.drain(name, gpu, "for repair", self.now)
                self._until(resume, f"{name} is drained")

    def _intrude(self, name):
        node = self.nodes[name]
        gpu = self.random.randrange(len(node.hardware.gpus))
        node.foreign.add(gpu)
        self._until(lambda: node.foreign.discard(gpu), f"someone takes GPU {gpu} of {name}")

    def _until(self, repair, what):
        seconds = self.random.choice((0, 1, 2, 6, 15))
        self._note(f"{what}, for {seconds} s")
        self.repairs.append((self.now + seconds, repair))

    def _any(self, keys):
        return self.random.choice(list(keys))

    def _chance(self):
        return self.noise and self.random.random() < self.noise

    def _note(self, what):
        self.story.append(f"{self.now:.0f} {what}")

    # The rules.

    def _check(self):
        for node in self.nodes.values():
            if len(shims := node.running()) > 1:
                cards = [(g, s.assignment.launch.share_bytes) for s in shims for g in s.gpus]
                check_cards(node.name, cards)
                hosts = [host_share(s.assignment.spec, node.hardware, len(s.gpus)) for s in shims]
                check_host(node.name, hosts)
        self.rules.each_second(self.cluster)
        if not self.cluster:
            return
        # A node's claims would hide the coordinator's mistakes, so its books are checked too.
        given, hosts = collections.defaultdict(list), collections.defaultdict(list)
        for job in self.cluster.jobs.values():
            for share in job.attempts[-1].nodes if job.parts and not job.post_mortem else ():
                given[share.name] += [(gpu, share.share_bytes) for gpu in share.gpus]
                hardware = self.nodes[share.name].hardware
                hosts[share.name].append(host_share(job.spec, hardware, len(share.gpus)))
        for name, gpus in given.items():
            check_cards(name, gpus)
            check_host(name, hosts[name])
        bodies = dict(self.store.rows("SELECT id, body FROM jobs WHERE ended = 0"))
        for job_id in self.acknowledged.values():
            if job_id in self.ended and job_id not in self.cluster.jobs:
                continue
            job = None if job_id in self.ended else self.cluster.jobs.get(job_id)
            if job and bodies.get(job_id) == job.SerializeToString():
                continue
            stored = self.store.job(job_id)
            if stored is None or not (job_id in self.cluster.jobs or specs.has_ended(stored.info)):
                raise Violation(f"job {job_id} was acknowledged, and is lost")
            if stored != self.cluster.jobs.get(job_id, stored) or job_id in self.ended:
                raise Violation(f"job {job_id} is not as it was committed")
            if specs.has_ended(stored.info):
                self.ended[job_id] = stored

    def _check_endings(self):
        """Returns how many jobs ended in each state."""
        if self.store.rows("SELECT count(*) FROM jobs") != [(len(self.acknowledged),)]:
            raise Violation("a submission made a job that was never acknowledged")
        for job_id, job in self.ended.items():
            # torchrun starts no rank until all of an attempt's nodes have come.
            nodes = collections.Counter(k for _, k in self.starts if k.startswith(f"{job.uid}-"))
            launched = [key for key, count in nodes.items() if count == self.sizes[key]]
            preempted = sum(attempt.HasField("preempted_by") for attempt in job.attempts)
            if len(launched) > job.spec.max_restarts + 1 + preempted:
                raise Violation(f"job {job_id} ran {len(launched)} times")
            stopped = any(found.code == "limit-exceeded" for found in job.findings)
            if stopped and not job.spec.name.endswith(f" {OUTGROWS}"):
                raise Violation(f"job {job_id} was stopped within its share")
            killed = any(found.code == "host-oom" for found in job.findings)
            if killed and not job.spec.name.endswith(f" {OVER_MEMORY}"):
                raise Violation(f"job {job_id} was killed within its memory")
            # Every job here fits, and no node stays broken.
            if job.info.state == job_pb2.JOB_STATE_REJECTED:
                raise Violation(f"job {job_id} was rejected: {[f.summary for f in job.findings]}")
            if job.info.state == job_pb2.JOB_STATE_SUCCEEDED:
                last = job.attempts[-1]
                ran = all(self.starts[node.name, last.id] for node in last.nodes)
                if not (ran and job.spec.name.endswith(" 0")):
                    raise Violation(f"job {job_id} is said to have succeeded, and did not")
                kept = [chunk.data.decode() for chunk in self.logs.read(job_id, 0)[0]]
                lines = range(int(job.spec.name.split()[0]))
                for own in (f"{last.id} {node.name} " for node in last.nodes):
                    if [line for line in kept if line.startswith(own)] != [
                        f"{own}{n}" for n in lines
                    ]:
                        raise Violation(f"job {job_id} succeeded, and its log is not whole")
        self.rules.check_accounts(self.cluster, self.ended.values(), self.now)
        return collections.Counter(job.info.state for job in self.ended.values())


def reason(cluster, job_id, now):
    cluster.explain(info := job_pb2.JobInfo(id=job_id), now)
    return info.activity


def simulate(seeds):
    """Returns how many jobs ended in each state."""
    endings = collections.Counter()
    for seed in seeds:
        try:
            endings += Simulation(seed).run()
        except Exception as error:
            raise Violation(f"seed {seed}: {error!r}") from error
    return endings


if __name__ == "__main__":
    simulation = Simulation(int(sys.argv[1]))
    try:
        simulation.run()
    finally:
        print(*simulation.story, sep="\n")
