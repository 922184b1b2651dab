"""From every node's own plan to the launch.

Several nodes move in step: they find addresses that reach, and rehearse together. All launch, or
none does.
"""

from muster_analysis.findings import ERROR, WARNING, finding
from muster_analysis.planning import cures, span, steps
from muster_coordinator.lifecycle.preflight_failures import (
    end_unlaunched,
    give_up_if_again,
    give_up_on,
)
from muster_coordinator.lifecycle.records import give, record, set_activity
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import AttemptNode
from muster_proto.node_pb2 import (
    LaunchOrder,
    Placement,
    ReachOrder,
    RehearseOrder,
    Rendezvous,
    StopOrder,
)
from muster_proto.specs import environment_of, users_settings
from muster_proto.state_pb2 import Job
from muster_proto.util import text


def hear_shared_step(job: Job, now: float) -> None:
    answered = [part for part in job.parts if part.HasField("answer")]
    spanning = job.parts[0].assignment.rehearse.HasField("rendezvous")
    if len(answered) < len(job.parts):
        if spanning and not all(cures.passed(part.answer.rehearsals[0]) for part in answered):
            for part in job.parts:  # or they would wait out a whole deadline for the failed one
                part.assignment.stop.CopyFrom(StopOrder(grace_s=1))
    elif job.parts[0].assignment.HasField("launch"):
        for node, part in zip(job.attempts[-1].nodes, job.parts, strict=True):
            node.command[:] = part.answer.command
        end_unlaunched(job, job_pb2.JOB_STATE_SUCCEEDED, now)
    elif job.parts[0].assignment.HasField("reach"):
        _after_reach(job, now)
    elif spanning:
        _after_spanning_rehearsal(job, now)
    elif len(job.parts) == 1 or job.post_mortem:
        _launch(job)
    elif odd := span.without_gpus(job.attempts[-1].nodes):
        summary = f"node {job.attempts[-1].nodes[odd[0]].name} has no GPU, and other nodes have"
        give_up_on(job, odd[0], [finding("too-few-gpus", ERROR, summary)], now)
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
    set_activity(job, "testing which addresses reach each other")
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
        give_up_if_again(job, index, found, now)
        return
    for node, contact, interface in zip(nodes, contacts, interfaces, strict=True):
        users = contact.own_variables if job.rules.own_environments else environment_of(job.spec)
        node.env.update(span.interface_env(interface, {*users, *node.machine.nccl_conf}))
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
    tried = span.strictest(
        [AttemptNode(env=p.assignment.rehearse.placement.env) for p in job.parts]
    )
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
    users_env = users_settings(job.spec, *(node.machine for node in nodes))
    if job.spec.skip_preflight or shared_gpus:
        search = cures.Search(planned, True, [])
    else:
        first = nodes[0]
        search = cures.search(
            first.machine, first.gpus, planned, users_env, job.spanning, spanning=True
        )
    if search.env is None:
        names = [node.name for node in nodes]
        found = _spanning_finding(search.trials, None)
        give_up_on(job, names.index(search.trials[0].blamed_nodes[-1]), [found], now)
    elif not search.over:
        set_activity(job, f"rehearsing collectives across {text.counted(len(nodes), 'node')}")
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
        if any(span.unused_efa(nodes, trial, users_env | search.env) for trial in search.trials):
            record(job, [finding("efa-unused", WARNING)])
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
    set_activity(job, "")
    job.ClearField("quarantine")
    for index, (node, part) in enumerate(zip(job.attempts[-1].nodes, job.parts, strict=True)):
        give(
            part,
            LaunchOrder(
                placement=_placement(node),
                ranks=node.ranks,
                share_bytes=node.share_bytes,
                dry_run=not steps.will_launch(job),
                rendezvous=_rendezvous(job, index),
            ),
        )
