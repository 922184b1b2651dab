"""The fault simulation's rules for limits, shared GPUs, preemption and accounts.

They read the jobs' records and do their own arithmetic, so a mistake in a decision is not repeated.
"""

import collections
import math

from muster_coordinator.scheduling.accounts import Tally
from muster_proto import job_pb2

GPU_BYTES = 24 << 30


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


def gpus_held(job):
    nodes = job.attempts[-1].nodes if job.parts and not job.post_mortem else ()
    return sum(node.share_bytes / GPU_BYTES or len(node.gpus) for node in nodes)


class SharingRules:
    def __init__(self, limits):
        """`limits` are everyone's."""
        self.limits = limits
        self.max_gpus = limits.max_gpus if limits.HasField("max_gpus") else math.inf
        # By attempt id: its owner and its GPUs, while the coordinator last knew it to run.
        self.running, self.metered = {}, collections.Counter()
        self.seen = collections.Counter()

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
        before = {job.info.id: _copy(job) for job in jobs} if _any_preemptible(jobs) else {}
        try:
            cluster.schedule(now)
        finally:
            for job in jobs if before else ():
                if job.promises > before[job.info.id].promises:
                    self._check_eviction(job, before, cluster)
                if job.parts and not (before[job.info.id].parts or job.post_mortem):
                    _check_no_theft(job, jobs, now)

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
        victims = {key for key in left if _gave_way_to(cluster.jobs[key], going[key], job)}
        for victim in (going[key] for key in victims):
            owners = [old for old in before.values() if old.info.owner == victim.info.owner]
            beyond = sum(gpus_held(old) or old.granted.max * len(old.parts) for old in owners)
            lower = victim.spec.priority < job.spec.priority + (beyond > self.max_gpus)
            if not (victim.spec.preemptible and lower):
                raise Violation(f"job {victim.info.id} need not give way to job {job.info.id}")

        def fits(staying, kept=0):
            nodes = (cluster.nodes[name] for name in job.promised_nodes)
            free = (_free(job, node, staying, before.values()) for node in nodes)
            return min(free) >= job.spec.gpus.min + kept

        # Idle GPUs may be kept for a job that is ahead in the queue.
        waiting = (old for key, old in before.items() if not old.parts and key != job.info.id)
        ahead = [old.spec.gpus.min for old in waiting if old.spec.priority >= job.spec.priority]

        staying = [old for key, old in going.items() if key not in left]
        if len(job.promised_nodes) < job.spec.min_nodes or not fits(staying):
            raise Violation(
                f"jobs were preempted for nothing: job {job.info.id} still cannot start"
            )
        for key in (key for key in victims if going[key].attempts[-1].HasField("launched_at")):
            if fits([*staying, going[key]], max(ahead, default=0)) and left == victims:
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
        if any(abs(a - b) > 1e-6 for a, b in pairs):
            raise Violation(f"the accounts do not add up: {pairs}")


def _copy(job):
    return type(job).FromString(job.SerializeToString())


def _any_preemptible(jobs):
    return any(job.spec.preemptible or job.promised_nodes for job in jobs)


def _gave_way_to(victim, old, job):
    if victim.parts:
        return victim.attempts[-1].preempted_by == job.info.id
    # One in preflight leaves no record.
    return any(node.name in job.promised_nodes for node in old.attempts[-1].nodes)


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


def _check_no_theft(job, jobs, now):
    names = {node.name for node in job.attempts[-1].nodes} if job.granted.max else set()
    for other in jobs:
        waits = other.info.state == job_pb2.JOB_STATE_QUEUED and now < other.promised_until
        kept = names & set(other.promised_nodes) - set(other.excluded)
        if waits and kept and job.spec.priority <= other.spec.priority:
            raise Violation(
                f"job {job.info.id} took the room that was made for job {other.info.id}"
            )
