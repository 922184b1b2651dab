"""Which notices are due, and their words."""

from collections.abc import Container, Iterable, Mapping
from datetime import datetime
from typing import Literal, NamedTuple

from muster_analysis.findings import ERROR, NOTE, WARNING, finding
from muster_analysis.report.terminal.job import headline
from muster_analysis.report.view import View
from muster_analysis.watch import idle_gpus
from muster_proto import event_pb2, job_pb2, specs
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Report
from muster_proto.state_pb2 import Node
from muster_proto.util import text

# The occasions of a job's notices. They are stored.
FIRST_WARNING, IDLE, END = "warning", "idle", "end"
NOT_SENT = "notice-failed"

# Chat services take about 2,000 characters.
MAX_SENTENCE, MAX_TROUBLES = 600, 10

# A node's name, with a GPU's number unless the whole node is lost.
Trouble = tuple[str, int | None]


class Notice(NamedTuple):
    title: str
    body: str
    kind: Literal["info", "success", "warning", "failure"]


def of_job(report: Report) -> dict[str, Notice]:
    """All that have come due so far, by occasion."""
    due, job = {}, report.job
    warnings = {FIRST_WARNING: (first := _first_warning(report))}
    # It announces the job's end, so it is told even if it is not the first.
    if not (specs.has_ended(job) or (first and first.code == idle_gpus.CODE)):
        warnings[IDLE] = next((f for f in report.findings if f.code == idle_gpus.CODE), None)
    for occasion, found in warnings.items():
        if found is None:
            continue
        name = job.name + (", simulated" if job.simulated else "")
        title = f"{'sweep' if job.counts else 'job'} {job.id} ({name}) has a warning: {found.code}"
        due[occasion] = _notice(title, [*_explained("Warning", found), _more(report)], "warning")
    if specs.has_ended(job):
        due[END] = _ending(report)
    return due


def not_sent(occasion: str, service: str, why: str) -> Finding:
    what = {
        FIRST_WARNING: "the notice of the first warning",
        IDLE: "the notice of idle GPUs",
        END: "the notice of the job's end",
    }
    summary = f"{what.get(occasion, 'your default notice')} was not sent to {service}: {why}"
    return finding(NOT_SENT, NOTE, summary, subject=f"{occasion} {service}")


def troubles(nodes: Iterable[Node], lost: Container[str]) -> dict[Trouble, str]:
    """What an administrator has drained, they know of."""
    found: dict[Trouble, str] = {}
    for node in nodes:
        if node.name in lost and not node.HasField("drained"):
            found[node.name, None] = (
                f"Node {node.name} is lost: its worker no longer reports. "
                "Check the machine, its network and its muster-worker service."
            )
        for gpu in node.machine.gpus:
            if gpu.quarantine and gpu.index not in node.drained_gpus:
                found[node.name, gpu.index] = (
                    f"GPU {gpu.index} of {node.name} is quarantined: {gpu.quarantine}. "
                    f"Once it is mended, run `muster resume {node.name}:{gpu.index}`."
                )
    return found


def of_nodes(new: Mapping[Trouble, str]) -> Notice:
    lost = sum(gpu is None for _, gpu in new)
    counts = (lost, "lost node"), (len(new) - lost, "quarantined GPU")
    title = " and ".join(text.counted(count, noun) for count, noun in counts if count)
    lines = list(new.values())
    if rest := lines[MAX_TROUBLES:]:
        lines[MAX_TROUBLES:] = [f"`muster nodes` shows {len(rest)} more."]
    return _notice(title, lines, "failure")


def _first_warning(report: Report) -> Finding | None:
    """One that came while the job went on. An error counts once the job has restarted after it."""
    if report.HasField("sweep"):  # its one finding is why it is held
        return next(iter(report.findings), None)
    job, launched = report.job, report.attempts[-1].number if report.attempts else 0
    survived = {
        found.code: found
        for found in reversed(report.findings)
        if found.severity == WARNING or (found.severity == ERROR and found.attempt < launched)
    }
    for event in report.events:
        with_the_end = specs.has_ended(job) and event.at >= job.ended_at
        is_finding = event.kind == event_pb2.EVENT_KIND_JOB_FINDING
        if is_finding and not with_the_end and event.codes[0] in survived:
            return survived[event.codes[0]]
    return None


def _ending(report: Report) -> Notice:
    job = report.job
    verdict = headline(report, View(job.ended_at, 80, "", datetime.fromtimestamp))
    lines = [text.sentence(verdict)]
    causes = (f for f in report.findings if f.severity == ERROR and f.code == job.cause)
    if cause := next(causes, None):
        lines += _explained("Cause", cause)
    if warnings := dict.fromkeys(f.code for f in report.findings if f.severity == WARNING):
        lines.append(f"Warnings: {', '.join(warnings)}.")
    lines.append(_more(report))
    if job.state == job_pb2.JOB_STATE_SUCCEEDED:
        return _notice(verdict, lines, "success")
    return _notice(
        verdict, lines, "info" if job.state == job_pb2.JOB_STATE_CANCELLED else "failure"
    )


def _explained(label: str, found: Finding) -> list[str]:
    node = f" on {found.node}" if found.node else ""
    sites = [site for site in found.sites if site.rank in found.ranks][:1]
    return [
        f"{label} ({found.code}{node}): {found.summary}",
        *(f"Rank {site.rank}: {site.file}:{site.line}" for site in sites),
        f"Remedy: {found.remedy}",
    ]


def _more(report: Report) -> str:
    return f"`muster report {report.job.id}` has more."


def _notice(
    title: str, lines: list[str], kind: Literal["info", "success", "warning", "failure"]
) -> Notice:
    cut = (line if len(line) <= MAX_SENTENCE else f"{line[:MAX_SENTENCE]}..." for line in lines)
    return Notice(f"Muster: {text.one_line(title)}", "\n".join(map(text.one_line, cut)), kind)
