"""A sweep: its jobs ranked, with the curves of the best."""

from muster.dashboard.page import Content, Page
from muster.dashboard.rendering import address
from muster.errors import BadInput
from muster_analysis.report import ranking
from muster_analysis.report.html import curves, overlays
from muster_analysis.report.html.findings import cards
from muster_proto import specs
from muster_proto.job_pb2 import Report


class SweepPage(Page):
    path, template, period_s = "/sweeps/{name}", "sweep.html", 2.0
    # The reports of the best jobs, of which one that has ended is not asked for again.
    _best: tuple[Report, ...] = ()

    def content(self) -> Content:
        report = self.lab.report(self.name)
        if not report.HasField("sweep"):
            raise BadInput(f"{self.name} is not a sweep")
        metrics = sorted({name for member in report.sweep.jobs for name in member.metrics})
        usual = ranking.LOSS if ranking.LOSS in metrics or not metrics else metrics[0]
        metric, highest = self.query.get("metric", usual), "highest" in self.query
        ranked = ranking.rank(report.sweep.jobs, metric, highest=highest)
        known = {one.job.id: one for one in self._best if specs.has_ended(one.job)}
        first = ranked.best(curves.MOST_LINES)
        self._best = tuple(known.get(one.id) or self.lab.report(one.id) for one in first)
        values = overlays.ranking_parts(ranked, self._best) | {
            "job": report.job,
            "counts": ranking.counts_in_words(report.job),
            "cards": cards(report.findings),
            "metrics": metrics,
            "job_address": lambda job_id: address("jobs", job_id),
        }
        return Content(f"{report.job.name} (sweep {report.job.id})", values)
