"""The frames of `muster top`. A line that does not fit is cut, so that nothing jumps."""

import collections
import textwrap
from collections.abc import Sequence

from muster_analysis.live import activity, nodes, words
from muster_analysis.live.tracker import progress_of
from muster_analysis.report.terminal.cut_table import Row, cut_line, cut_table
from muster_analysis.report.terminal.table import Cell
from muster_analysis.report.view import View
from muster_proto import finding_pb2, job_pb2, live_pb2
from muster_proto.contract_json import word
from muster_proto.live_pb2 import LiveGpu, LiveJob, LiveNode, LiveRank, LookResponse
from muster_proto.util import text
from muster_proto.util.quantities import size

# As many as it takes.
UNLIMITED = 1 << 30
NEXT_IN_QUEUE = 20
# What the queue's table needs beside a reason. A reason that would be cut gets its own line.
QUEUE_COLUMNS = 40

_SEVERITIES = {finding_pb2.SEVERITY_ERROR: "red", finding_pb2.SEVERITY_WARNING: "yellow"}
_ACTIVITIES = {
    live_pb2.RANK_ACTIVITY_COMPUTING: "green",
    live_pb2.RANK_ACTIVITY_LOADING: "yellow",
    live_pb2.RANK_ACTIVITY_WAITING: "magenta",
    live_pb2.RANK_ACTIVITY_IDLE: "red",
    live_pb2.RANK_ACTIVITY_STOPPED: "red",
}


def overview(
    look: LookResponse, view: View, rows: int = UNLIMITED, selected: str = ""
) -> list[str]:
    """Jobs get their lines first, and the GPUs are shown in less detail if need be."""
    running, queue = words.split_queue(look)
    queue = queue if selected else queue[:NEXT_IN_QUEUE]
    jobs = _jobs(running, view, selected, _share(rows, 2 if look.nodes or queue else 1))
    waiting = _queue(queue, look.queued, view, selected, _share(rows, 4))
    # Less the summary, and the blank lines between the sections.
    room = rows - 4 - len(jobs) - len(waiting)
    gpus = gpu_lines(look, view) if sum(len(n.gpus) for n in look.nodes) < room else []
    if not gpus or len(gpus) > room:
        gpus = _nodes(look.nodes, view, room)
    if (spare := room - len(gpus)) > 0:
        longer = _jobs(running, view, selected, len(jobs) + spare)
        spare, jobs = spare - (len(longer) - len(jobs)), longer
        waiting = _queue(queue, look.queued, view, selected, len(waiting) + spare)
    sections = [[_summary(look, len(running), view)], gpus, jobs, waiting]
    if not look.jobs:
        hint = "No job is running. Try `muster run train.py`, or `muster submit train.py`."
        sections.append([cut_line((hint, "dim"), view)])
    return [line for section in sections if section for line in ("", *section)][1:]


def gpu_lines(look: LookResponse, view: View) -> list[str]:
    jobs = {job.info.id: job.info for job in look.jobs}
    rows = []
    for node in look.nodes:
        for gpu in node.gpus:
            style, last = "dim" if gpu.stale else "", gpu.index == node.gpus[-1].index
            use = f"{gpu.utilisation_percent}%" if gpu.HasField("utilisation_percent") else ""
            heat = f"{gpu.temperature_c}°C" if gpu.HasField("temperature_c") else ""
            readings = [(reading, style) for reading in (use, words.gpu_memory(gpu), heat)]
            cells: list[Cell] = [f"{node.name}:{gpu.index}", words.model(gpu), *readings]
            rows.append(Row([*cells, _user_of(gpu, node, jobs)], _remarks(node) if last else ()))
        if not node.gpus:
            rows.append(Row([node.name, "no GPU", "", "", "", node.state], _remarks(node)))
    return cut_table(("GPU", "MODEL", ">USE", ">MEMORY", ">TEMP", "USED BY"), rows, view)


def job_lines(job: LiveJob, view: View) -> list[str]:
    info = job.info
    figures = words.figures(progress_of(info.last) if info.HasField("last") else job.progress)
    title = f"job {info.id} ({info.name}) · {word(job_pb2.JobState, info.state)} · {info.place}"
    facts = [
        figures.step and f"step {figures.step}",
        figures.rate and f"{figures.rate} steps/s",
        figures.loss and f"loss {figures.loss}",
        (left := words.time_left(job)) and f"{left} left",
    ]
    head = [(title.removesuffix(" · "), "bold"), (" · ".join(filter(None, facts)), "")]
    lines = [
        cut_line((line, look), view)
        for said, look in (*head, *_job_remarks(job))
        for line in textwrap.wrap(said, max(view.columns, 10), subsequent_indent="  ")
    ]
    names = ("RANK", "ON", ">STEP", ">RAM", ">GPU MEM", "DOING")
    ranks = cut_table(names, [_rank_row(rank) for rank in job.ranks], view)
    return [*lines, "", *ranks] if ranks else lines


def _share(rows: int, parts: int) -> int:
    return max((rows - 4) // parts, 3)


def _summary(look: LookResponse, running: int, view: View) -> str:
    gpus = [gpu for node in look.nodes for gpu in node.gpus]
    simulated = " (simulated)" * any(node.simulated for node in look.nodes)
    facts = [
        f"{view.local_time(view.now):%H:%M:%S}",
        f"{sum(gpu.free for gpu in gpus)} of {text.counted(len(gpus), 'GPU')} free{simulated}"
        if gpus
        else "no GPU",
        f"{running:,} running",
        f"{look.queued:,} queued",
    ]
    return cut_line((" · ".join(facts), "bold"), view)


def _user_of(gpu: LiveGpu, node: LiveNode, jobs: dict[str, job_pb2.JobInfo]) -> Cell:
    infos = [jobs.get(job_id) or job_pb2.JobInfo(id=job_id) for job_id in gpu.jobs]
    users = [" ".join(filter(None, (f"job {i.id}", i.owner, i.name))) for i in infos]
    users += [*map(nodes.describe_process, gpu.foreign), gpu.fault]
    said = ", ".join(filter(None, users)) or ("free" if gpu.free else node.state)
    return "stale: " * gpu.stale + said, _mark(gpu)[1]


def _mark(gpu: LiveGpu) -> tuple[str, str]:
    if gpu.fault:
        return "!", "red"
    if gpu.jobs or gpu.foreign:
        return ("#", "cyan") if gpu.jobs else ("?", "yellow")
    return (".", "green") if gpu.free else ("-", "dim")


def _remarks(node: LiveNode) -> list[Cell]:
    closed: list[Cell] = [(f"{node.name} is {node.state}: {node.reason}", "yellow")]
    found = [(f"{f.code}: {f.summary}", _SEVERITIES[f.severity]) for f in node.findings]
    return [*closed[: bool(node.reason)], *found]


def _nodes(every: Sequence[LiveNode], view: View, room: int) -> list[str]:
    """A line each. Where not all fit, those in trouble come first, and then those with room."""

    def notes(node: LiveNode) -> str:
        faults = [f"GPU {gpu.index} is out of use" for gpu in node.gpus if gpu.fault]
        stale = "stale" * any(gpu.stale for gpu in node.gpus)
        return "; ".join(
            filter(None, [node.reason, stale, *faults, *(f.code for f in node.findings)])
        )

    shown = list(every)
    if len(shown) >= room:
        shown.sort(key=lambda node: (not notes(node), -sum(gpu.free for gpu in node.gpus)))
        del shown[max(room - 2, 1) :]
    rows = []
    for node in shown:
        uses = [g.utilisation_percent for g in node.gpus if g.HasField("utilisation_percent")]
        counts = collections.Counter(_mark(gpu)[0] for gpu in node.gpus)
        cells: list[Cell] = [
            node.name,
            f"{len(node.gpus)} {words.model(node.gpus[0])}" if node.gpus else "none",
            f"{sum(uses) // len(uses)}%" if uses else "",
            (text.spans(gpu.index for gpu in node.gpus if gpu.free), "green"),
            str(counts["#"] or ""),
            (str(counts["?"] or ""), "yellow"),
            (notes(node), "yellow"),
        ]
        rows.append(Row(cells))
    lines = cut_table(("NODE", "GPUS", ">USE", "FREE", "IN JOBS", "FOREIGN", "NOTES"), rows, view)
    return lines + _more(len(every) - len(shown), view)


def _jobs(jobs: list[LiveJob], view: View, selected: str, room: int) -> list[str]:
    def row(job: LiveJob) -> Row:
        info, style = job.info, "dim" if job.progress.stale else ""
        figures = [(figure, style) for figure in words.figures(job.progress)]
        cells: list[Cell] = [
            info.id,
            info.owner,
            info.name,
            *figures,
            words.time_left(job),
            info.place,
        ]
        return Row(cells, _job_remarks(job), info.id == selected)

    names = "JOB", "USER", "NAME", ">STEP", ">STEPS/S", ">LOSS", ">LEFT", "GPUS"
    shown = _window([row(job) for job in jobs], room)
    return cut_table(names, shown, view) + _more(len(jobs) - len(shown), view)


def _job_remarks(job: LiveJob) -> list[tuple[str, str]]:
    info, found = job.info, job.finding
    doing = "preflight" * (info.state == job_pb2.JOB_STATE_PREFLIGHT)
    remarks = [
        (words.metrics(job.progress.metrics), "cyan"),
        ("; ".join(filter(None, [doing, info.activity, words.caveat(job.progress)])), "yellow"),
        (found.code and f"{found.code}: {found.summary}", _SEVERITIES.get(found.severity, "dim")),
    ]
    return [remark for remark in remarks if remark[0]]


def _queue(jobs: list[LiveJob], length: int, view: View, selected: str, room: int) -> list[str]:
    narrow = any(len(job.info.activity) > view.columns - QUEUE_COLUMNS for job in jobs)

    def row(job: LiveJob) -> Row:
        info, start = job.info, words.expected_start(job, view.now)
        why = ("", [(info.activity, "dim")]) if narrow else (info.activity, [])
        return Row([info.id, info.owner, info.name, start, why[0]], why[1], info.id == selected)

    shown = _window([row(job) for job in jobs], room)
    lines = cut_table(("QUEUED", "USER", "NAME", "STARTS", "WHY"), shown, view)
    return lines + _more(length - len(shown), view)


def _window(rows: list[Row], room: int) -> list[Row]:
    """As many as fit below a heading, with the selected one among them."""
    heights = [1 + len(row.remarks) for row in rows]
    if sum(heights) < room:
        return rows
    first = last = next((place for place, row in enumerate(rows) if row.selected), 0)
    while first and sum(heights[first - 1 : last + 1]) <= room - 2:
        first -= 1
    while last + 1 < len(rows) and sum(heights[first : last + 2]) <= room - 2:
        last += 1
    return rows[first : last + 1]


def _more(count: int, view: View) -> list[str]:
    return [cut_line((f"and {count:,} more", "dim"), view)] if count > 0 else []


def _rank_row(rank: LiveRank) -> Row:
    cells: list[Cell] = [
        str(rank.rank),
        rank.node + (f":{rank.gpu}" if rank.HasField("gpu") else ""),
        f"{rank.step:,}" if rank.step else "",
        size(rank.host_memory_bytes) if rank.host_memory_bytes else "",
        size(rank.gpu_memory_bytes) if rank.gpu_memory_bytes else "",
        (
            "stale: " * rank.stale + activity.describe(rank),
            "dim" if rank.stale else _ACTIVITIES.get(rank.activity, ""),
        ),
    ]
    place = words.place_of(rank)
    stands = f"for {text.duration(rank.still_s)}" + (place and f" at {place}")
    return Row(cells, [(stands, "dim")] * (rank.still_s >= activity.STALL_S))
