"""Several jobs' curves in one chart, and the page that ranks them."""

from collections.abc import Sequence
from typing import Any

from muster_analysis.report import ranking
from muster_analysis.report.contents import measured, trained_attempt
from muster_analysis.report.html import curves, environment
from muster_analysis.report.html.axes import count_ticks
from muster_analysis.report.html.charts import Chart, Series, chart
from muster_proto import sweeps
from muster_proto.job_pb2 import Attempt, Report
from muster_proto.metric_pb2 import Metric


def ranking_page(title: str, ranked: ranking.Ranking, best: Sequence[Report]) -> str:
    template = environment().get_template("ranking_page.html")
    return template.render(ranking_parts(ranked, best), title=title)


def ranking_parts(ranked: ranking.Ranking, best: Sequence[Report]) -> dict[str, Any]:
    """`best` has the reports of the first jobs, whose curves are drawn."""
    names = [
        f"{report.job.id}: {sweeps.in_words(dict(sorted(report.job.parameters.items())))}"
        if report.job.parameters
        else f"{report.job.id}: {report.job.name}"
        for report in best
    ]
    drawn = charts(names, [trained_attempt(report) for report in best])
    headings, *rows = ranking.ranked_table(ranked)
    return {
        "ranked": ranked,
        "headings": headings,
        "rows": rows,
        "charts": sorted(drawn, key=lambda one: one.title != ranked.metric),
        "drawn": len(best) if drawn else 0,
        "simulated": any(report.job.simulated for report in best),
    }


def charts(
    names: Sequence[str], attempts: Sequence[Attempt], *, by_samples: bool = False
) -> list[Chart]:
    drawn = [_losses(names, attempts, by_samples)] + [
        curves.metric_chart(
            [(name, metric_of(one, key)) for name, one in zip(names, attempts, strict=True)]
        )
        for key in metric_names(attempts)
    ]
    return [one for one in drawn if one]


def metric_names(attempts: Sequence[Attempt]) -> list[str]:
    return list(dict.fromkeys(metric.name for attempt in attempts for metric in attempt.metrics))


def metric_of(attempt: Attempt, name: str) -> Metric:
    return next((metric for metric in attempt.metrics if metric.name == name), Metric(name=name))


def _losses(names: Sequence[str], attempts: Sequence[Attempt], by_samples: bool) -> Chart | None:
    """A run with no curve keeps its place, and so every run its colour."""
    series, unscaled = [], []
    for name, attempt in zip(names, attempts, strict=True):
        curve, scale = attempt.training.loss, attempt.training.global_batch if by_samples else 1
        series.append(Series(name, [(p.step * scale, measured(p, "loss")) for p in curve.points]))
        unscaled += [name] * bool(curve.points and not curve.scaling_known)
    if not any(one.points for one in series):
        return None
    wide = curves.is_wide([loss for one in series for _, loss in one.points if loss is not None])
    remarks = ["log scale" * wide, f"of unknown scale: {', '.join(unscaled)}" * bool(unscaled)]
    remark, x_name = "; ".join(filter(None, remarks)), "samples seen" if by_samples else "steps"
    return chart("Loss", remark, series, x_name, count_ticks, logarithmic=wide)
