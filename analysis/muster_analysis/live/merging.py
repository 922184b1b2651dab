"""One view from several sources: a cluster, the user's own runs, and the machine itself."""

from collections.abc import Sequence

from muster_analysis.live import nodes, tracker
from muster_proto import job_pb2
from muster_proto.job_pb2 import JobInfo, Report
from muster_proto.live_pb2 import LiveGpu, LiveJob, LiveNode, LookResponse, SearchRequest


def merged(
    cluster: LookResponse, runs: Sequence[LookResponse], here: LiveNode | None, user: str
) -> LookResponse:
    """GPUs are told apart by UUID. The cluster knows them best, and then the machine itself.

    With no `here`, there are no nodes.
    """
    look = LookResponse()
    look.CopyFrom(cluster)
    look.ClearField("jobs")
    for run in runs:
        look.jobs.extend(run.jobs)
        look.queued += run.queued
    for job in look.jobs:
        job.info.owner = user
    look.jobs.extend(cluster.jobs)
    if here is None:
        return look
    known = {gpu.uuid: (node, gpu) for node in look.nodes for gpu in node.gpus}
    # A machine with no GPU is worth a line only if its driver is broken.
    for node in (here, *(node for run in runs for node in run.nodes)):
        if any(gpu.uuid not in known for gpu in node.gpus) or (node is here and node.findings):
            _add_node(look, node, known)
        for gpu in node.gpus:
            host, shown = known[gpu.uuid]
            tenants = [nodes.Tenant(job, user) for job in gpu.jobs if job not in shown.jobs]
            nodes.add_tenants(shown, tenants)
            if gpu.jobs and host.state == "idle":
                host.state = "busy"
    return look


def _add_node(
    look: LookResponse, node: LiveNode, known: dict[str, tuple[LiveNode, LiveGpu]]
) -> None:
    """Runs that were shown different GPUs of one machine make one node."""
    same = (
        n for n in look.nodes if n.local and (n.name, n.simulated) == (node.name, node.simulated)
    )
    indices = {gpu.index for gpu in node.gpus if gpu.uuid not in known}
    host = next((n for n in same if indices.isdisjoint(gpu.index for gpu in n.gpus)), None)
    if host is None:
        host = look.nodes.add()
        host.CopyFrom(node)
        host.ClearField("gpus")
        host.local = True
    host.gpus.extend(gpu for gpu in node.gpus if gpu.uuid not in known)
    host.gpus.sort(key=lambda gpu: gpu.index)
    known.update((gpu.uuid, (host, gpu)) for gpu in host.gpus)


def aged(look: LookResponse, age_s: float) -> LookResponse:
    """The last answer of a source that has given none for this long."""
    if not age_s:
        return look
    old = LookResponse()
    old.CopyFrom(look)
    for job in old.jobs:
        if job.HasField("progress"):
            job.progress.age_s += age_s
            job.progress.stale = True
        for rank in job.ranks:
            rank.stale = True
    for gpu in (gpu for node in old.nodes for gpu in node.gpus):
        gpu.stale = True
    return old


def of_report(report: Report, age_s: float) -> LiveJob:
    """For a run that cannot be asked. `age_s` is that of its saved report."""
    job = LiveJob(info=report.job)
    if newest := [found for found in report.findings if found.code != "simulated"]:
        job.finding.CopyFrom(nodes.first_line(newest[0]))
    if report.job.state == job_pb2.JOB_STATE_RUNNING and report.attempts:
        job.progress.CopyFrom(tracker.stored_progress(report.attempts[-1]))
        job.progress.age_s, job.progress.stale = age_s, True
    return job


def matches(info: JobInfo, request: SearchRequest) -> bool:
    return (
        request.owner in ("", info.owner)
        and (not request.states or info.state in request.states)
        and request.name.casefold() in info.name.casefold()
        and (not request.HasField("before") or info.submitted_at < request.before)
    )
