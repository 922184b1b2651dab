"""Several runs side by side: their curves overlaid, and what differed."""

from collections.abc import Sequence
from functools import cached_property

from muster.dashboard.page import Content, Page
from muster.dashboard.pages.following import Following
from muster.errors import BadInput
from muster_analysis.findings import NOTE
from muster_analysis.live import words
from muster_analysis.live.tracker import stored_progress
from muster_analysis.report import comparing
from muster_analysis.report.contents import measured, trained_attempt
from muster_analysis.report.html import curves, overlays
from muster_analysis.report.html.findings import cards
from muster_analysis.report.terminal.comparison import shown
from muster_proto.contract_json import word
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Attempt, JobState, Report
from muster_proto.util.quantities import PART_NAMES, UNKNOWN, number, seconds

Row = tuple[str, list[str]]


class ComparePage(Page):
    path, template, period_s = "/compare", "compare.html", 1.0

    @cached_property
    def _jobs(self) -> list[Following]:
        ids = list(dict.fromkeys(self.query.getlist("job")))
        if len(ids) > curves.MOST_LINES:
            raise BadInput(f"at most {curves.MOST_LINES} runs can be compared, not {len(ids)}")
        return [Following(self.lab, job_id) for job_id in ids]

    def content(self) -> Content:
        reports = [job.refresh() for job in self._jobs]
        attempts = [trained_attempt(report) for report in reports]
        can_count = all(attempt.training.global_batch for attempt in attempts)
        by_samples = can_count and self.query.get("by") == "samples"
        names = [words.title_of(report.job) for report in reports]
        facts = [comparing.facts_of(report) for report in reports]
        rows = [(key, [shown(one[key]) for one in facts]) for key in (facts[0] if facts else ())]
        values = {
            "jobs": [report.job for report in reports],
            "charts": overlays.charts(names, attempts, by_samples=by_samples),
            "can_count": can_count,
            "by_samples": by_samples,
            "results": [
                ("state", [word(JobState, r.job.state) for r in reports]),
                *_results(attempts),
            ],
            "differing": [row for row in rows if len(set(row[1])) > 1],
            "same": [row for row in rows if len(set(row[1])) == 1],
            "findings": [(other.job, cards(_warnings(reports[0], other))) for other in reports[1:]],
        }
        return Content("Compare " + ", ".join(report.job.id for report in reports), values)


def _warnings(first: Report, other: Report) -> list[Finding]:
    return [found for found in comparing.compare(first, other).findings if found.severity > NOTE]


def _results(attempts: Sequence[Attempt]) -> list[Row]:
    trainings = [attempt.training for attempt in attempts]
    speeds = [measured(training, "samples_per_s") for training in trainings]
    rows = [
        ("last loss", [words.figures(stored_progress(a)).loss or UNKNOWN for a in attempts]),
        *(
            (name, [words.last_of(overlays.metric_of(a, name)) or UNKNOWN for a in attempts])
            for name in overlays.metric_names(attempts)
        ),
        (
            "steps",
            [
                number(max(t.steps, *(p.step for p in t.loss.points[-1:]), 0) or None)
                for t in trainings
            ],
        ),
        ("samples each second", [number(speed) for speed in speeds]),
        ("speed-up", [f"{s / speeds[0]:.2f} ×" if s and speeds[0] else UNKNOWN for s in speeds]),  # noqa: RUF001
        ("step", [seconds(training.step.total_s or None) for training in trainings]),
        *(
            (name, [seconds(measured(training.step, part)) for training in trainings])
            for part, name in PART_NAMES.items()
        ),
    ]
    return [row for row in rows if set(row[1]) - {UNKNOWN}]
