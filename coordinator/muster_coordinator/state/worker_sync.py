"""The exchange with workers: what they report goes to their jobs, and their orders come back."""

from muster_analysis.findings import frames
from muster_analysis.watch import verdicts
from muster_coordinator import lifecycle
from muster_coordinator.state.job_table import Placed
from muster_coordinator.state.node_table import NodeTable
from muster_coordinator.state.nodes import LiveNode
from muster_proto.finding_pb2 import Stack
from muster_proto.node_pb2 import AttemptStatus
from muster_proto.service_pb2 import ReportGaps, SyncResponse
from muster_proto.state_pb2 import Job

# A verdict needs samples no older than this from every node.
FRESH_SAMPLE_S = 3.0
JUDGE_EVERY_S = 0.2
# From all nodes together. They take about half of the event loop's time.
REPORTS_PER_S = 512
LONGEST_GAP_S = FRESH_SAMPLE_S - 1
# With ranks standing still on more nodes than this, none of them is heard sooner than the rest.
MANY_STALLED = 128


def report_gaps(nodes: NodeTable) -> ReportGaps | None:
    """None for a small cluster. They grow in steps, since each changes every node's orders."""
    calm_s = min(len(nodes) // 64 * 64 / REPORTS_PER_S, LONGEST_GAP_S, nodes.timeout_s / 5)
    stall_s = calm_s if len(nodes.stalled) > MANY_STALLED else calm_s / 2
    return ReportGaps(calm_s=calm_s, stall_s=stall_s) if calm_s else None


def orders(node: LiveNode) -> SyncResponse:
    response = SyncResponse(drained_gpus=node.record.drained_gpus, resumes=node.record.resumes)
    for job in node.jobs.values():
        part = job.parts[node.index_in(job)]
        if not part.lost:
            assignment = response.assignments.add()
            assignment.CopyFrom(part.assignment)
            # After the launch it is only weight, and it holds secrets.
            if not (assignment.launch.confirmed or job.rules.own_environments):
                assignment.spec.CopyFrom(job.spec)
                assignment.spec.gpus.CopyFrom(job.granted)
    return response


def hear(placed: Placed, node: LiveNode, nodes: NodeTable, now: float) -> None:
    """Give a job its node's latest status, and judge its ranks if every node's is fresh."""
    job, watch = placed.job, placed.watch
    status = node.statuses[job.attempts[-1].id]
    if placed.live.metrics and lifecycle.is_launching(job):
        ended = status.done and lifecycle.answers(job, node.index_in(job), status)
        if metrics := placed.live.metrics_to_save(now, ended=ended):
            lifecycle.record_metrics(job, metrics)
    lifecycle.hear(job, node.index_in(job), status, watch, now)
    sampled = node.sampled_at[status.attempt_id] == now and status.sample
    if not (sampled and lifecycle.is_launching(job)):
        return
    watch.note_progress(status.ranks, now)
    placed.live.hear(node.name, status, now)
    statuses = _statuses(job, nodes)
    stale = any(
        now - nodes[name].sampled_at.get(status.attempt_id, 0) > FRESH_SAMPLE_S
        for part, name in zip(job.parts, placed.nodes, strict=True)
        if not part.HasField("answer")
    )
    if statuses is None or stale:
        watch.pause()
    elif job.HasField("verdict") or now - watch.observed_at >= JUDGE_EVERY_S:
        lifecycle.judge(job, statuses, watch, now)


def stacks(job: Job, nodes: NodeTable) -> list[Stack] | None:
    """The answer to the latest request for stacks, once every node has given it."""
    statuses = _statuses(job, nodes)
    wanted = job.parts[0].assignment.stack_requests
    if statuses is None or not all(s.done or s.stack_requests >= wanted for s in statuses):
        return None
    ranks = [rank for status in statuses for rank in status.ranks]
    dumps = [Stack(ranks=[r.rank], label=d.label, frames=d.frames) for r in ranks for d in r.dumps]
    return [*verdicts.stacks(ranks), *frames.grouped(dumps)]


def may_be_idle(placed: Placed, nodes: NodeTable) -> bool:
    """A quick look, which rules out most jobs."""
    return any(status.gpus_idle_s for status in nodes[placed.nodes[0]].statuses.values())


def gpus_idle_s(placed: Placed, nodes: NodeTable, now: float) -> float | None:
    """For how long the job has used no GPU on any node. None unless each has just said."""
    statuses = _statuses(placed.job, nodes)
    if statuses is None or any(
        status.done or now - nodes[name].sampled_at.get(status.attempt_id, 0) > FRESH_SAMPLE_S
        for status, name in zip(statuses, placed.nodes, strict=True)
    ):
        return None
    return min(status.gpus_idle_s for status in statuses)


def _statuses(job: Job, nodes: NodeTable) -> list[AttemptStatus] | None:
    """Every node's latest word on the launch, or None if one has given none."""
    statuses = []
    for index, (part, share) in enumerate(zip(job.parts, job.attempts[-1].nodes, strict=True)):
        status = nodes[share.name].statuses.get(job.attempts[-1].id)
        if part.HasField("answer"):
            status = part.answer
        elif status is None or not lifecycle.answers(job, index, status):
            return None
        statuses.append(status)
    return statuses
