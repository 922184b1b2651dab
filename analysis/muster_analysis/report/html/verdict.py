"""What a reader learns before scrolling: how the job ended, why, and its size."""

from dataclasses import dataclass
from datetime import datetime, timezone

from muster_analysis.live.words import last_of
from muster_analysis.report.contents import measured, trained_attempt
from muster_analysis.report.times import times_of
from muster_analysis.report.view import View
from muster_proto import finding_pb2, job_pb2, specs
from muster_proto.contract_json import word
from muster_proto.job_pb2 import Report
from muster_proto.util import text
from muster_proto.util.quantities import UNKNOWN, number, seconds

_VERBS = {
    job_pb2.JOB_STATE_UNSPECIFIED: "is in a state that this Muster does not know",
    job_pb2.JOB_STATE_QUEUED: "is queued",
    job_pb2.JOB_STATE_PREFLIGHT: "is in preflight",
    job_pb2.JOB_STATE_RUNNING: "is running",
    job_pb2.JOB_STATE_REJECTED: "was rejected",
    job_pb2.JOB_STATE_TIMED_OUT: "timed out",
    job_pb2.JOB_STATE_CANCELLED: "was cancelled",
}


@dataclass(frozen=True)
class Verdict:
    # A state or a severity, which sets the colour.
    tone: str
    # Such as "Job “train” hung".
    title: str
    # The cause, or that none was found.
    lead: str
    submitted: str
    figures: list[tuple[str, str]]


def verdict(report: Report, view: View) -> Verdict:
    job = report.job
    tone = word(job_pb2.JobState, job.state)
    name = f"Job “{job.name}”" if job.name else f"Job {job.id}"
    title = f"{name} {_VERBS.get(job.state, tone)}"
    alarms = [f for f in report.findings if f.severity > finding_pb2.SEVERITY_NOTE]
    if job.state == job_pb2.JOB_STATE_SUCCEEDED and _only_planned(report):
        title = f"{name} was planned, and not run"
    elif job.state == job_pb2.JOB_STATE_SUCCEEDED and alarms:
        tone = "warning"
        preemptions = sum(attempt.HasField("preempted_by") for attempt in report.attempts)
        counts = {"restart": len(report.attempts) - 1 - preemptions, "preemption": preemptions}
        breaks = [text.counted(count, noun) for noun, count in counts.items() if count > 0]
        title += (
            f" after {' and '.join(breaks)}"
            if breaks
            else f", with {text.counted(len(alarms), 'warning')}"
        )
    if alarms:
        lead = max(alarms, key=lambda found: found.severity).summary
    elif job.state == job_pb2.JOB_STATE_SUCCEEDED:
        lead = "Muster found nothing wrong."
    else:
        lead = text.sentence(job.activity) if job.activity else ""
    submitted = f"{datetime.fromtimestamp(job.submitted_at, timezone.utc):%Y-%m-%d %H:%M} UTC"
    return Verdict(tone, title, lead, submitted if job.submitted_at else "", _figures(report, view))


def _only_planned(report: Report) -> bool:
    return bool(report.attempts) and all(
        attempt.began_at and not attempt.HasField("launched_at") for attempt in report.attempts
    )


def _figures(report: Report, view: View) -> list[tuple[str, str]]:
    job = report.job
    figures = []
    if times := times_of(job, view.now, report.attempts):
        figures.append(("Waited", text.duration(times.waited_s)))
        if times.ran_s is not None:
            figures.append(
                ("Ran" if specs.has_ended(job) else "Running", text.duration(times.ran_s))
            )
    if not report.attempts:
        return figures
    nodes = report.attempts[-1].nodes
    if ranks := sum(node.ranks for node in nodes):
        figures.append(("Ranks", str(ranks)))
    gpus = sum(len(node.gpus) for node in nodes)
    figures.append(("Simulated GPUs" if job.simulated else "GPUs", str(gpus or "none")))
    if len(nodes) > 1:
        figures.append(("Nodes", str(len(nodes))))
    if len(report.attempts) > 1:
        figures.append(("Attempts", str(len(report.attempts))))
    if (attempt := trained_attempt(report)).HasField("training"):
        figures += [
            ("Step", seconds(attempt.training.step.total_s or None)),
            ("Samples/s", number(measured(attempt.training, "samples_per_s"))),
            ("Global batch", number(measured(attempt.training, "global_batch"))),
        ]
    return figures + [(metric.name, last_of(metric) or UNKNOWN) for metric in attempt.metrics]
