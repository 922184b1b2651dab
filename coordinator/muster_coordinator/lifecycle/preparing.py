"""An attempt from its survey until each node has made and rehearsed its own plan."""

from collections.abc import Sequence

from muster_analysis.findings import ERROR, NOTE, WARNING, finding, identity, is_hardware
from muster_analysis.planning import health, p2p, steps
from muster_analysis.planning.subset import links_among
from muster_coordinator.lifecycle.launching import hear_shared_step
from muster_coordinator.lifecycle.preflight_failures import (
    end_unlaunched,
    give_up_if_again,
    give_up_on,
    requeue,
    start_again,
)
from muster_coordinator.lifecycle.records import give, record, set_activity
from muster_proto import job_pb2
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import AttemptNode, GpuRequest
from muster_proto.links import ends
from muster_proto.node_pb2 import (
    AttemptStatus,
    SurveyOrder,
)
from muster_proto.specs import users_settings
from muster_proto.state_pb2 import Job, Node
from muster_proto.util import text

# So that a node whose inventory misleads the scheduler is not asked in a tight loop.
RETRY_S = 5.0


def begin_attempt(job: Job, nodes: Sequence[Node], granted: GpuRequest, now: float) -> None:
    job.preflights += 1
    number, attempt_id = len(job.attempts) + 1, f"{job.uid}-{job.preflights}"
    attempt = job.attempts.add(number=number, id=attempt_id, began_at=now)
    job.granted.CopyFrom(granted)
    job.info.state = job_pb2.JOB_STATE_PREFLIGHT
    set_activity(job, "looking for the cause" if job.post_mortem else "")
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


def hear(job: Job, index: int, status: AttemptStatus, now: float) -> None:
    part = job.parts[index]
    if status.error and job.rules.needs_every_node:
        record(job, [finding("launch-failed", ERROR, status.error)], index)
        end_unlaunched(job, job_pb2.JOB_STATE_FAILED, now)
    elif status.error or status.unfit:
        name = job.attempts[-1].nodes[index].name
        why = status.unfit or status.error
        found = finding("node-unfit", WARNING, f"node {name} is skipped: {why}", subject=why)
        if status.unfit:
            give_up_on(job, index, [found], now)
        else:
            give_up_if_again(job, index, found, now)
    elif status.claim_lost:
        start_again(job, now)
    elif not status.done:
        if status.activity:
            probing = part.assignment.HasField("probe")
            set_activity(
                job, status.activity, job_pb2.ACTIVITY_KIND_PROBING_PAIR if probing else None
            )
    elif part.assignment.HasField("survey") and (task := _too_old_to(job.spec, status)):
        name, why = job.attempts[-1].nodes[index].name, f"its worker is too old to {task}"
        found = finding("node-unfit", WARNING, f"node {name} is skipped: {why}", subject=why)
        found.remedy = "Ask the cluster's administrator to upgrade Muster on that node."
        give_up_on(job, index, [found], now)
    elif not part.ready:
        _hear_own_step(job, index, status, now)
    else:
        part.answer.CopyFrom(status)
        hear_shared_step(job, now)


def _too_old_to(spec: job_pb2.JobSpec, survey: AttemptStatus) -> str:
    """A worker that sends no `code` ignores these fields, and would run the job without them."""
    if survey.HasField("code"):
        return ""
    if spec.code.snapshot:
        return "unpack a snapshot"
    if spec.image:
        return "run a job in an image"
    return "give a terminal" if spec.shell else ""


def _hear_own_step(job: Job, index: int, status: AttemptStatus, now: float) -> None:
    part, node = job.parts[index], job.attempts[-1].nodes[index]
    surveyed = part.assignment.HasField("survey")
    if status.HasField("machine"):
        node.machine.CopyFrom(status.machine)
    if surveyed:
        part.ClearField("remembered")
        part.contact.CopyFrom(status.contact)
        _note_code(job, index, status)
    part.remembered.extend(status.rehearsals)

    step = steps.next_step(job, index, now, surveyed=surveyed)
    if isinstance(step, steps.Next):
        give(part, step.order)
        where = "" if job.rules.only_node else f"{node.name}: "
        set_activity(job, where + step.activity, step.kind)
    elif isinstance(step, steps.Ready):
        record(job, _own_findings(job, node, step), index)
        part.ready = True
        part.answer.done = True
        # A restarted worker would survey again, and listen on another port than its peers are told.
        part.assignment.ClearField("survey")
        # Two jobs that each kept one node's turn while they waited for the other's would deadlock.
        part.assignment.hold.gpus[:] = node.gpus
        part.assignment.hold.SetInParent()
        hear_shared_step(job, now)
    elif step.shortage and not job.rules.waits_on_node and not job.post_mortem:
        requeue(job, now)
        job.not_before = now + RETRY_S
    else:
        give_up_on(job, index, _own_findings(job, node, step), now)


def _note_code(job: Job, index: int, status: AttemptStatus) -> None:
    if status.code.changed and not job.post_mortem:
        script = text.printable(job.spec.code.script.decode(errors="replace"))
        summary = f"{script} was edited after the job was submitted, and runs as it is now"
        record(job, [finding("code-changed", WARNING, f"the script {summary}")])
    if folder := text.printable(status.code.runs_in)[:1000]:
        name = job.attempts[-1].nodes[index].name
        summary = f"node {name} lacks the job's folder, so there it runs in {folder}"
        record(job, [finding("runs-in-copy", NOTE, summary)], index)


def _own_findings(job: Job, node: AttemptNode, step: steps.Ready | steps.Unable) -> list[Finding]:
    if job.spec.purpose == job_pb2.PURPOSE_DOCTOR:
        first, second = health.examine(node.machine), step.findings
        if isinstance(step, steps.Unable) and job.spec.gpus.kind != GpuRequest.KIND_DEFAULT:
            first, second = second, first  # what denies the GPUs that were asked for is an error
        return first + [f for f in second if identity(f) not in map(identity, first)]
    if job.post_mortem:
        known = {identity(found, on_any_node=True) for found in job.findings}
        before = [n for n in job.attempts[-2].nodes if n.name == node.name]
        used = {gpu for n in before for gpu in n.gpus}
        pairs = {pair for n in before for pair in _direct_pairs(job, n)}
        for found in step.findings:
            # A fault that has only now appeared, under the job, is what ended it.
            under = used & set(found.gpus) or any((p.a, p.b) in pairs for p in found.pairs)
            if is_hardware(found) and identity(found, on_any_node=True) not in known and under:
                found.severity = ERROR if found.severity == WARNING else found.severity
    return step.findings


def _direct_pairs(job: Job, node: AttemptNode) -> set[tuple[int, int]]:
    """The pairs between which the attempt may have copied directly."""
    links = links_among(node.machine.links, node.gpus)
    if node.ranks >= len(node.gpus):  # or one process drove several, with copies of its own
        env = users_settings(job.spec, node.machine) | dict(node.env)
        links = p2p.in_use(node.machine, links, env)
    return set(map(ends, links))
