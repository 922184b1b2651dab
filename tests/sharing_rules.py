"""The fault simulation's rules for limits, shares, preemption, idleness and accounts.

They read the jobs' records and do their own arithmetic, so a mistake in a decision is not repeated.
"""

import collections
import math

from muster_analysis.findings import ERROR, WARNING
from muster_coordinator.scheduling.accounts import Tally
from muster_proto import job_pb2

GPU_BYTES = 24 << 30
CORES, HOST_BYTES = 8, 64 << 30
# The clock by which idleness is measured runs so much faster, so that a minute of it is soon over.
HURRY = 6
_FAILED = job_pb2.JOB_STATE_FAILED


class Violation(AssertionError):
    pass


def check_cards(name, promises):
    """Each is a GPU's number, and a share's bytes or zero for the whole of it."""
    sizes = collections.defaultdict(list)
    for gpu, size in promises:
        sizes[gpu].append(size)
    for gpu, each in sizes.items():
        if len(each) > 1 and not all(each):
            raise Violation(f"GPU {gpu} of {name} has two owners")
        if sum(each) > GPU_BYTES:
            raise Violation(f"GPU {gpu} of {name} is promised beyond its memory: {each}")


def host_share(spec, node, gpus):
    """The cores and the memory of a job that has so many GPUs of this machine."""
    if not (node.isolation.split_by_gpu and node.gpus and gpus):
        return spec.cpus, spec.memory_bytes
    part = (spec.gpu_share_bytes + (512 << 20)) / GPU_BYTES if spec.gpu_share_bytes else gpus
    cores, size = (int(whole // len(node.gpus) * part) for whole in (CORES, HOST_BYTES))
    return spec.cpus or max(cores, 1), spec.memory_bytes or size


def check_host(name, shares):
    cores, size = map(sum, zip((0, 0), *shares, strict=True))
    if cores > CORES or size > HOST_BYTES:
        raise Violation(f"{name} is promised beyond its cores or its memory: {shares}")


def gpus_held(job, undecided=0):
    """A node whose preflight has yet to pick counts as `undecided`."""
    nodes = job.attempts[-1].nodes if job.parts and not job.post_mortem else ()
    return sum(node.share_bytes / GPU_BYTES or len(node.gpus) or undecided for node in nodes)


class SharingRules:
    def __init__(self, limits):
        """`limits` are everyone's."""
        self.limits = limits
        self.max_gpus = limits.max_gpus if limits.HasField("max_gpus") else math.inf
        # By attempt id: its owner and its GPUs, while the coordinator last knew it to run.
        self.running, self.metered = {}, collections.Counter()
        self.seen = collections.Counter()
        # By attempt id and node: the number of readings in each run that showed no use.
        self.unused = collections.defaultdict(list)
        # By attempt id: when it was last warned of idleness. And those that were ended for it.
        self.warned, self.ended_idle = {}, set()

    def read(self, name, attempt_id, unused, is_first):
        """`is_first` since the worker started."""
        runs = self.unused[attempt_id, name]
        if is_first or not unused:
            runs.append(0)
        runs[-1] += unused

    def pass_time(self, cluster, now):
        """The only moment at which idleness is judged."""
        if not self.unused:
            return cluster.pass_time(now)
        jobs = [placed.job for placed in cluster.jobs.placed.values()]
        before = [job.idle_warned_at for job in jobs]
        try:
            return cluster.pass_time(now)
        finally:
            for job, warned_at in zip(jobs, before, strict=True):
                if job.parts and job.attempts[-1].id not in self.ended_idle:
                    self._check_idleness(job, warned_at, cluster.limits.defaults, now)

    def _check_idleness(self, job, warned_at, limits, now):
        attempt, timeout = job.attempts[-1], limits.idle_timeout_s or math.inf
        found = {f.severity for f in job.findings if f.code == "gpu-idle"}
        if not found:
            return
        longest = min(max(self.unused[attempt.id, n.name], default=0) - 1 for n in attempt.nodes)
        if job.idle_warned_at not in (0, warned_at):
            self.warned[attempt.id] = now
            if longest < timeout / 2:
                raise Violation(f"job {job.info.id} was called idle, and was not known to be")
        if ERROR in found:
            self.ended_idle.add(attempt.id)
            if longest < timeout:
                raise Violation(f"job {job.info.id} was called idle, and was not known to be")
            if WARNING not in found or now - self.warned.get(attempt.id, now) < timeout / 2:
                raise Violation(f"job {job.info.id} was ended as idle with no time to answer")

    def each_second(self, cluster):
        """`cluster` is None while the coordinator is down."""
        if cluster:
            jobs = list(cluster.jobs.values())
            self.running = {
                job.attempts[-1].id: (job.info.owner, gpus_held(job))
                for job in jobs
                if job.info.state == job_pb2.JOB_STATE_RUNNING
            }
            self._check_limits(jobs)
        for attempt_id, (owner, gpus) in self.running.items():
            self.metered[attempt_id, owner] += gpus

    def _check_limits(self, jobs):
        firm = collections.Counter()
        for job in jobs:
            firm[job.info.owner] += 0 if job.spec.preemptible else gpus_held(job)
            if job.parts and job.info.held_by and not job.post_mortem:
                raise Violation(f"job {job.info.id} started while it was held")
            longest = self.limits.max_time_s
            if longest and not 0 < job.spec.time_limit_s <= longest:
                raise Violation(f"job {job.info.id} may run past its owner's limit")
        if max(firm.values(), default=0) > self.max_gpus + 1e-6:
            raise Violation(f"the limit of {self.max_gpus} GPUs is passed: {dict(firm)}")

    def schedule(self, cluster, now):
        """One pass of the scheduler, after which each preemption must prove its worth."""
        jobs = list(cluster.jobs.values())
        before = {job.info.id: _copy(job) for job in jobs} if _may_preempt(jobs) else {}
        try:
            cluster.schedule(now)
        finally:
            for job in jobs if before else ():
                if job.promises > before[job.info.id].promises:
                    self._check_eviction(job, before, cluster)
                if job.parts and not (before[job.info.id].parts or job.post_mortem):
                    _check_no_theft(job, jobs, before, now)

    def _check_eviction(self, job, before, cluster):
        self.seen["preemptions"] += 1
        if job.promises > 3:
            raise Violation(f"job {job.info.id} preempts in a loop")
        going = {
            key: old for key, old in before.items() if old.parts and not old.attempts[-1].outcome
        }
        left = {
            key
            for key in going
            if key in cluster.jobs
            and (not cluster.jobs[key].parts or cluster.jobs[key].attempts[-1].outcome)
        }
        promised = [one for key, one in cluster.jobs.items() if one.promises > before[key].promises]
        victims = {k for k in left if _gave_way_to(cluster.jobs[k], going[k], job, promised)}
        for victim in (going[key] for key in victims):
            owners = [old for old in before.values() if old.info.owner == victim.info.owner]
            beyond = sum(gpus_held(old, undecided=old.granted.max) for old in owners)
            lower = victim.spec.priority < job.spec.priority + (beyond > self.max_gpus)
            if not (victim.spec.preemptible and lower):
                raise Violation(f"job {victim.info.id} need not give way to job {job.info.id}")

        def fits(staying, ahead=()):
            kept = max((other.spec.gpus.min for other in ahead), default=0)
            return all(
                _free(job, node, staying, before.values()) >= job.spec.gpus.min + kept
                and _host_holds(job, node, staying, ahead)
                for node in (cluster.nodes[name] for name in job.promised_nodes)
            )

        # Room may be kept for a job that is ahead in the queue.
        waiting = (old for key, old in before.items() if not old.parts and key != job.info.id)
        ahead = [old for old in waiting if old.spec.priority >= job.spec.priority]

        staying = [old for key, old in going.items() if key not in left]
        # Jobs that started in this pass take room too. A look for a cause is soon over.
        new = [one for key, one in cluster.jobs.items() if one.parts and not before[key].parts]
        new = [one for one in new if not one.post_mortem]
        if len(job.promised_nodes) < job.spec.min_nodes or not fits([*staying, *new]):
            raise Violation(
                f"jobs were preempted for nothing: job {job.info.id} still cannot start"
            )
        for key in (key for key in victims if going[key].attempts[-1].HasField("launched_at")):
            if fits([*staying, *new, going[key]], ahead) and left == victims:
                raise Violation(f"job {key} was preempted for nothing: there was room without it")

    def check_accounts(self, cluster, ended, now):
        """An attempt that some node could not launch is dropped, and ran no rank."""
        kept = {attempt.id for job in ended for attempt in job.attempts}
        expected = collections.Counter()
        for (attempt_id, owner), seconds in self.metered.items():
            expected[owner] += seconds if attempt_id in kept else 0
        tally = Tally(0, range(990, int(now) + 1, 7))
        for page in cluster.ledger.pages(cluster.jobs.values(), 0, now):
            tally.add(page)
        found = tally.result()
        users = collections.Counter({user.name: user.gpu_seconds for user in found.users})
        sums = [sum(one.gpu_seconds for one in each) for each in (found.nodes, found.days)]
        pairs = [(users[name], expected[name]) for name in {*users, *expected}]
        pairs += [(total, expected.total()) for total in (*sums, found.total.gpu_seconds)]
        failed = {a.id for job in ended for a in job.attempts if a.outcome == _FAILED}
        crashed = sum(seconds for (key, _), seconds in self.metered.items() if key in failed)
        idle = [part for job in ended for part in self._idle_parts(job)]
        pairs += [
            (found.total.idle_gpu_seconds, sum(seconds for _, seconds in idle)),
            (found.total.crashed_gpu_seconds, crashed - sum(s for key, s in idle if key in failed)),
            (found.total.starts, sum(a.HasField("launched_at") for j in ended for a in j.attempts)),
        ]
        if any(abs(a - b) > 1e-6 for a, b in pairs):
            raise Violation(f"the accounts do not add up: {pairs}")

    def _idle_parts(self, job):
        """Each attempt's id and idle GPU seconds, on each node."""
        for attempt in (one for one in job.attempts if one.HasField("launched_at")):
            lost = any(found.code == "node-lost" for found in job.findings)
            for node in attempt.nodes:
                runs = (count - 1 for count in self.unused[attempt.id, node.name])
                seconds = sum(run for run in runs if run * HURRY >= 60)
                # A node that was given up on cannot tell the rest.
                if node.idle_s > seconds or (node.idle_s < seconds and not lost):
                    raise Violation(f"job {job.info.id} was idle for {seconds} s: {node.idle_s}")
                counted = min(node.idle_s, attempt.ended_at - attempt.launched_at)
                yield attempt.id, counted * (node.share_bytes / GPU_BYTES or len(node.gpus))


def _copy(job):
    return type(job).FromString(job.SerializeToString())


def _may_preempt(jobs):
    matters = any((job.spec.preemptible and job.parts) or job.promised_nodes for job in jobs)
    return matters and not all(job.parts for job in jobs)


def _gave_way_to(victim, old, job, promised):
    if victim.parts:
        return victim.attempts[-1].preempted_by == job.info.id
    # One in preflight leaves no record. Of those that were promised its nodes, the first took it.
    names = {node.name for node in old.attempts[-1].nodes}
    takers = [one for one in promised if names & set(one.promised_nodes)]
    return job in takers and job.spec.priority == max(one.spec.priority for one in takers)


def _free(job, node, staying, everyone):
    def on_node(jobs):
        placed = (other for other in jobs if other.parts and not other.post_mortem)
        return [n for other in placed for n in other.attempts[-1].nodes if n.name == node.name]

    free, wanted = 0, job.spec.gpu_share_bytes
    ours = {gpu for share in on_node(everyone) for gpu in share.gpus}
    # A job with --share-gpus may have joined an outsider, who stays when it leaves.
    ours -= {
        gpu.index
        for share in on_node(other for other in everyone if other.spec.share_gpus)
        for gpu in share.machine.gpus
        if gpu.holders and gpu.index in share.gpus
    }
    for gpu in node.record.machine.gpus:
        foreign = gpu.holders and gpu.index not in ours and not job.spec.share_gpus
        sizes = [share.share_bytes for share in on_node(staying) if gpu.index in share.gpus]
        joins = wanted and all(sizes) and sum(sizes) + wanted + (512 << 20) <= GPU_BYTES
        free += not (foreign or gpu.index in node.record.drained_gpus) and bool(joins or not sizes)
    return free


def _host_holds(job, node, staying, ahead):
    machine = node.record.machine
    placed = [(j, n) for j in staying for n in j.attempts[-1].nodes if n.name == node.name]
    shares = [host_share(j.spec, machine, len(n.gpus) or j.granted.max) for j, n in placed]
    if machine.isolation.split_by_gpu and not machine.gpus:
        shares += [(CORES, HOST_BYTES) for other, _ in placed if other.granted.max]
    kept = [host_share(other.spec, machine, other.spec.gpus.min) for other in ahead]
    wanted = host_share(job.spec, machine, job.spec.gpus.min)
    # A job with no GPU takes a core even if it asks for none.
    busy = sum(other.spec.cpus or 1 for other, _ in placed if not other.granted.max)
    if not job.spec.gpus.max and busy + (job.spec.cpus or 1) > CORES:
        return False
    return all(
        not ours or ours + sum(others) <= whole
        for whole, ours, *others in zip((CORES, HOST_BYTES), wanted, *shares, *kept, strict=True)
    )


def _check_no_theft(job, jobs, before, now):
    names = {node.name for node in job.attempts[-1].nodes}
    # One that had nodes when the pass began, and lost them in it, was waiting for no room.
    for other in (one for one in jobs if not before[one.info.id].parts):
        if not (job.spec.gpus.max and other.spec.gpus.max):
            # Cores and memory are given at once, so within a pass the job may have come first.
            asks = any(one.spec.cpus or one.spec.memory_bytes for one in (job, other))
            rival = asks or job.spec.gpus.max == other.spec.gpus.max
            if not rival or other.promises > before[other.info.id].promises:
                continue
        waits = other.info.state == job_pb2.JOB_STATE_QUEUED and now < other.promised_until
        kept = names & set(other.promised_nodes) - set(other.excluded)
        if waits and kept and job.spec.priority <= other.spec.priority:
            raise Violation(
                f"job {job.info.id} took the room that was made for job {other.info.id}"
            )
