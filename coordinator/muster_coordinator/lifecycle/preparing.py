"""An attempt from its survey to its launch.

Each node first makes and rehearses its own plan. Several nodes then move in step: they find
addresses that reach, and rehearse together. All launch, or none does.
"""

from collections.abc import Sequence

from muster_coordinator.findings import ERROR, NOTE, WARNING, finding, is_hardware
from muster_coordinator.lifecycle.records import end, enqueue, give, names_nodes, record
from muster_coordinator.preflight import cures, health, span, steps
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2, text
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import AttemptNode, GpuRequest, JobState
from muster_proto.node_pb2 import (
    AttemptStatus,
    LaunchOrder,
    Placement,
    ReachOrder,
    RehearseOrder,
    Rendezvous,
    StopOrder,
    SurveyOrder,
)
from muster_proto.specs import environment_of
from muster_proto.state_pb2 import Job, Node

# So that a node whose inventory misleads the scheduler is not asked in a tight loop.
RETRY_S = 5.0


def begin_attempt(job: Job, nodes: Sequence[Node], granted: GpuRequest, now: float) -> None:
    job.preflights += 1
    number, attempt_id = len(job.attempts) + 1, f"{job.uid}-{job.preflights}"
    attempt = job.attempts.add(number=number, id=attempt_id, began_at=now)
    job.granted.CopyFrom(granted)
    job.info.state = job_pb2.JOB_STATE_PREFLIGHT
    job.info.activity = "looking for the cause" if job.post_mortem else ""
    if any(node.machine.simulated for node in nodes) and not job.info.simulated:
        job.info.simulated = True
        record(job, [finding("simulated", NOTE)])
    for node in nodes:
        attempt.nodes.add(name=node.name)
        part = job.parts.add()
        part.assignment.attempt_id, part.assignment.attempt_number = attempt_id, number
        part.assignment.job_id, part.assignment.owner = job.info.id, job.info.owner
        part.assignment.nodes = len(nodes)
        give(part, SurveyOrder(forget_good=job.healing, quarantine=job.quarantine))


def requeue(job: Job, now: float) -> None:
    """Give up a preflight as if it had never begun. The job keeps its place in the queue."""
    if job.post_mortem:
        _end_unlaunched(job, job_pb2.JOB_STATE_REJECTED, now)
        return
    del job.attempts[-1]
    enqueue(job, job.queued_at)


def hear(job: Job, index: int, status: AttemptStatus, now: float) -> None:
    part = job.parts[index]
    if status.error and _needs_every_node(job):
        record(job, [finding("launch-failed", ERROR, status.error)], index)
        _end_unlaunched(job, job_pb2.JOB_STATE_FAILED, now)
    elif status.error or status.unfit:
        name = job.attempts[-1].nodes[index].name
        found = finding(
            "node-unfit", WARNING, f"node {name} is skipped: {status.unfit or status.error}"
        )
        if status.unfit:
            _give_up_on(job, index, [found], now)
        else:
            _give_up_if_again(job, index, found, now)
    elif status.claim_lost:
        start_again(job, now)
    elif not status.done:
        job.info.activity = status.activity or job.info.activity
    elif not part.ready:
        _hear_own_step(job, index, status, now)
    else:
        part.answer.CopyFrom(status)
        _hear_shared_step(job, now)


def start_again(job: Job, now: float) -> None:
    """After a passing mishap, such as an outsider taking a GPU between survey and claim."""
    requeue(job, now)
    job.not_before = now + steps.SURVEY_AGAIN_S


def _hear_own_step(job: Job, index: int, status: AttemptStatus, now: float) -> None:
    part, node = job.parts[index], job.attempts[-1].nodes[index]
    surveyed = part.assignment.HasField("survey")
    if status.HasField("machine"):
        node.machine.CopyFrom(status.machine)
    if surveyed:
        part.ClearField("remembered")
        part.contact.CopyFrom(status.contact)
    part.remembered.extend(status.rehearsals)

    step = steps.next_step(job, index, now, surveyed=surveyed)
    if isinstance(step, steps.Next):
        give(part, step.order)
        job.info.activity = f"{node.name}: {step.activity}" if names_nodes(job) else step.activity
    elif isinstance(step, steps.Ready):
        record(job, _own_findings(job, node, step), index)
        part.ready = True
        part.answer.done = True
        # A restarted worker would survey again, and listen on another port than its peers are told.
        part.assignment.ClearField("survey")
        # Two jobs that each kept one node's turn while they waited for the other's would deadlock.
        part.assignment.hold.gpus[:] = node.gpus
        part.assignment.hold.SetInParent()
        _hear_shared_step(job, now)
    elif step.shortage and not job.solo and not job.post_mortem:
        requeue(job, now)
        job.not_before = now + RETRY_S
    else:
        _give_up_on(job, index, _own_findings(job, node, step), now)


def _own_findings(job: Job, node: AttemptNode, step: steps.Ready | steps.Unable) -> list[Finding]:
    if job.spec.purpose == job_pb2.PURPOSE_DOCTOR:
        first, second = health.examine(node.machine), step.findings
        if isinstance(step, steps.Unable) and job.spec.gpus.kind != GpuRequest.KIND_DEFAULT:
            first, second = second, first  # what denies the GPUs that were asked for is an error
        return first + [f for f in second if f.summary not in {seen.summary for seen in first}]
    if job.post_mortem:
        known = {found.summary for found in job.findings}
        used = {gpu for n in job.attempts[-2].nodes if n.name == node.name for gpu in n.gpus}
        for found in step.findings:
            # A fault that has only now appeared, under the job, is what ended it.
            under = used & set(found.gpus) or any({p.a, p.b} <= used for p in found.pairs)
            if is_hardware(found) and found.summary not in known and under:
                found.severity = ERROR if found.severity == WARNING else found.severity
    return step.findings


def _give_up_if_again(job: Job, index: int, found: Finding, now: float) -> None:
    """A brief outage or a briefly full disk looks broken too, so once is not enough."""
    if any(old.summary == found.summary for old in job.findings):
        _give_up_on(job, index, [found], now)
    else:
        record(job, [found], index)
        start_again(job, now)


def _needs_every_node(job: Job) -> bool:
    return job.solo and job.spec.min_nodes == job.spec.max_nodes


def _give_up_on(job: Job, index: int, findings: list[Finding], now: float) -> None:
    """This node cannot run this job. In a queue, or with a range of nodes, others may."""
    if _needs_every_node(job) or job.post_mortem:
        if job.team and not job.post_mortem:
            findings[0].severity = ERROR
        record(job, findings, index)
        _end_unlaunched(job, job_pb2.JOB_STATE_REJECTED, now)
        return
    for found in findings:
        found.severity = min(found.severity, WARNING)
    record(job, findings, index)
    job.excluded[job.attempts[-1].nodes[index].name] = findings[0].summary
    requeue(job, now)


def _hear_shared_step(job: Job, now: float) -> None:
    answered = [part for part in job.parts if part.HasField("answer")]
    spanning = job.parts[0].assignment.rehearse.HasField("rendezvous")
    if len(answered) < len(job.parts):
        if spanning and not all(cures.passed(part.answer.rehearsals[0]) for part in answered):
            for part in job.parts:  # or they would wait out a whole deadline for the failed one
                part.assignment.stop.CopyFrom(StopOrder(grace_s=1))
    elif job.parts[0].assignment.HasField("launch"):
        for node, part in zip(job.attempts[-1].nodes, job.parts, strict=True):
            node.command[:] = part.answer.command
        _end_unlaunched(job, job_pb2.JOB_STATE_SUCCEEDED, now)
    elif job.parts[0].assignment.HasField("reach"):
        _after_reach(job, now)
    elif spanning:
        _after_spanning_rehearsal(job, now)
    elif len(job.parts) == 1 or job.post_mortem:
        _launch(job)
    elif odd := span.without_gpus(job.attempts[-1].nodes):
        summary = f"node {job.attempts[-1].nodes[odd[0]].name} has no GPU, and other nodes have"
        _give_up_on(job, odd[0], [finding("too-few-gpus", ERROR, summary)], now)
    else:
        _reach(job)


def _placement(node: AttemptNode, shared: cures.Env | None = None) -> Placement:
    return Placement(
        gpus=node.gpus, env=node.env if shared is None else span.with_shared(node, shared)
    )


def _rendezvous(job: Job, index: int) -> Rendezvous | None:
    if not job.HasField("rendezvous"):
        return None
    own = Rendezvous()
    own.CopyFrom(job.rendezvous)
    own.node_rank = index
    return own


def _reach(job: Job, *, again: bool = False) -> None:
    job.info.activity = "testing which addresses reach each other"
    contacts = [part.contact for part in job.parts]
    apart = len({contact.network for contact in contacts}) > 1
    for node, part in zip(job.attempts[-1].nodes, job.parts, strict=True):
        peers = [contact for contact in contacts if apart and contact != part.contact]
        give(part, ReachOrder(placement=_placement(node), peers=peers, again=again))
    job.parts[0].assignment.reach.cache_key = _cache_key(job)


def _cache_key(job: Job) -> str:
    """The first node remembers the rehearsals across nodes: it passes only once all have."""
    return span.cache_key(job.attempts[-1].nodes, [part.contact for part in job.parts])


def _after_reach(job: Job, now: float) -> None:
    nodes, contacts = job.attempts[-1].nodes, [part.contact for part in job.parts]
    reached = [part.answer.reached for part in job.parts]
    interfaces = [i for i in span.choose_interfaces(contacts, reached) if i is not None]
    if len(interfaces) < len(nodes) and not job.parts[0].assignment.reach.again:
        # A worker that has restarted since it answered says so now, and is not blamed.
        _reach(job, again=True)
        return
    if len(interfaces) < len(nodes):
        index, paths = span.most_cut_off(contacts, reached)
        summary = f"node {nodes[index].name} and the job's other nodes cannot reach each other"
        found = finding("node-unreachable", WARNING, summary, evidence=paths[:20])
        _give_up_if_again(job, index, found, now)
        return
    for node, contact, interface in zip(nodes, contacts, interfaces, strict=True):
        users = contact.own_variables if job.team else environment_of(job.spec)
        node.env.update(span.interface_env(interface, users))
        node.reason += f"; its peers reach it on {interface.name} ({interface.address})"
    port = job.parts[0].answer.free_port
    job.rendezvous.CopyFrom(Rendezvous(address=interfaces[0].address, port=port, nodes=len(nodes)))
    job.shared_env.update(span.strictest(nodes))
    planned = span.with_shared(nodes[0], job.shared_env)
    for known in [r for r in job.parts[0].answer.rehearsals if dict(r.env) == planned][-1:]:
        known.nodes[:] = [node.name for node in nodes]
        _note_spanning(job, known, dict(job.shared_env))
    _span(job, now)


def _after_spanning_rehearsal(job: Job, now: float) -> None:
    nodes = job.attempts[-1].nodes
    result = span.combine(
        [part.answer.rehearsals[0] for part in job.parts], [n.name for n in nodes]
    )
    tried = span.strictest([AttemptNode(env=job.parts[0].assignment.rehearse.placement.env)])
    _note_spanning(job, result, tried)
    for part in job.parts:
        part.assignment.ClearField("stop")
    _span(job, now)


def _note_spanning(job: Job, result: hw.Rehearsal, shared: cures.Env) -> None:
    result.gpus[:] = job.attempts[-1].nodes[0].gpus
    result.env.clear()
    result.env.update(shared)
    job.spanning.append(result)
    job.attempts[-1].rehearsals.append(result)


def _span(job: Job, now: float) -> None:
    nodes, planned = job.attempts[-1].nodes, dict(job.shared_env)
    shared_gpus = any(g.holders for n in nodes for g in n.machine.gpus if g.index in n.gpus)
    if job.spec.skip_preflight or shared_gpus:
        search = cures.Search(planned, True, [])
    else:
        first, users_env = nodes[0], environment_of(job.spec)
        search = cures.search(
            first.machine, first.gpus, planned, users_env, job.spanning, spanning=True
        )
    if search.env is None:
        names = [node.name for node in nodes]
        found = _spanning_finding(search.trials, None)
        _give_up_on(job, names.index(search.trials[0].blamed_nodes[-1]), [found], now)
    elif not search.over:
        job.info.activity = f"rehearsing collectives across {text.counted(len(nodes), 'node')}"
        sizes = [max(len(node.gpus), 1) for node in nodes]
        for index, (node, part) in enumerate(zip(nodes, job.parts, strict=True)):
            order = RehearseOrder(
                placement=_placement(node, search.env),
                rendezvous=_rendezvous(job, index),
                world_size=sum(sizes),
                first_rank=sum(sizes[:index]),
                cache_key="" if index else _cache_key(job),
            )
            give(part, order)
    else:
        if search.env != planned:
            record(job, [_spanning_finding(search.trials, search.env)])
        for node in nodes:
            env = span.with_shared(node, search.env)
            node.env.clear()
            node.env.update(env)
        _launch(job)


def _spanning_finding(trials: list[hw.Rehearsal], cure: cures.Env | None) -> Finding:
    blamed = trials[0].blamed_nodes
    where = f"across {', '.join(trials[0].nodes)}"
    where += f", first on {', '.join(blamed)}" if len(blamed) < len(trials[0].nodes) else ""
    found = steps.rehearsal_finding(trials, WARNING, cure, where)
    found.ClearField("gpus")
    return found


def _launch(job: Job) -> None:
    record(job, steps.world_size_change(job))
    job.info.activity = ""
    job.ClearField("quarantine")
    for index, (node, part) in enumerate(zip(job.attempts[-1].nodes, job.parts, strict=True)):
        give(
            part,
            LaunchOrder(
                placement=_placement(node),
                ranks=node.ranks,
                dry_run=not steps.will_launch(job),
                rendezvous=_rendezvous(job, index),
            ),
        )


def _end_unlaunched(job: Job, state: JobState.ValueType, now: float) -> None:
    job.attempts[-1].ended_at = now
    end(job, job.attempts[-2].outcome if job.post_mortem else state, now)
