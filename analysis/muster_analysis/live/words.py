"""The live figures in words, for the terminal and the browser alike. Unknown ones are empty."""

from collections.abc import Iterable
from typing import NamedTuple

from muster_proto import job_pb2
from muster_proto.live_pb2 import LiveGpu, LiveJob, LiveNode, LiveRank, LookResponse, Progress
from muster_proto.metric_pb2 import Metric
from muster_proto.util import text
from muster_proto.util.quantities import number

NOT_FINITE = "not finite"


class Figures(NamedTuple):
    step: str
    rate: str
    loss: str


def figures(progress: Progress) -> Figures:
    loss = value(progress.loss) if progress.HasField("loss") else ""
    return Figures(
        f"{progress.step:,}" if progress.HasField("step") else "",
        number(progress.steps_per_s) if progress.HasField("steps_per_s") else "",
        NOT_FINITE if progress.loss_not_finite else loss,
    )


def value(amount: float) -> str:
    """Four digits, since a loss or an accuracy moves in the third."""
    return f"{amount:,.0f}" if 1e4 <= abs(amount) < 1e9 else f"{amount:.4g}"


def last_of(metric: Metric) -> str:
    return value(metric.last) if metric.HasField("last") else NOT_FINITE if metric.count else ""


def metric_range(metric: Metric) -> str:
    """Such as "last 0.93, lowest 0.1, highest 0.94"."""
    if not metric.count:
        return "never printed"
    ends = f", lowest {value(metric.lowest)}, highest {value(metric.highest)}"
    return f"last {last_of(metric)}" + ends * (metric.lowest != metric.highest)


def metrics(some: Iterable[Metric]) -> str:
    return ", ".join(f"{metric.name} {last_of(metric)}" for metric in some if metric.count)


def caveat(progress: Progress) -> str:
    """Why the figures do not move."""
    if progress.stale:
        return "stale" + (f" for {text.duration(progress.age_s)}" if progress.age_s >= 1 else "")
    return f"no step for {text.duration(progress.paused_s)}" if progress.paused_s else ""


def title_of(info: job_pb2.JobInfo) -> str:
    return f"{info.name} ({info.id})" if info.name else f"job {info.id}"


def time_left(job: LiveJob) -> str:
    return text.duration(job.time_left_s) if job.HasField("time_left_s") else ""


def expected_start(job: LiveJob, now: float) -> str:
    if not job.HasField("expected_start_at"):
        return "unknown"
    wait_s = job.expected_start_at - now
    return f"in {text.duration(wait_s)}" if wait_s >= 1 else "now"


def gpu_memory(gpu: LiveGpu) -> str:
    """Such as "9.1/24 GiB"."""
    total = f"{gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else ""
    if not gpu.HasField("used_bytes"):
        return total
    return f"{gpu.used_bytes / 2**30:.1f}" + (f"/{total}" if total else " GiB")


def model(gpu: LiveGpu) -> str:
    return gpu.model.removeprefix("NVIDIA ").removeprefix("GeForce ") or "unknown"


def models(node: LiveNode) -> str:
    return ", ".join(dict.fromkeys(map(model, node.gpus))) + ", simulated" * node.simulated


def place_of(rank: LiveRank) -> str:
    return f"{rank.at.file.rpartition('/')[2]}:{rank.at.line}" if rank.at.file else ""


def split_queue(look: LookResponse) -> tuple[list[LiveJob], list[LiveJob]]:
    """The jobs that have nodes, and those that wait for some."""
    queued = job_pb2.JOB_STATE_QUEUED
    return (
        [job for job in look.jobs if job.info.state != queued],
        [job for job in look.jobs if job.info.state == queued],
    )
