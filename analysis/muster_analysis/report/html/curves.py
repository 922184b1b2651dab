"""Which curves the page draws of a training: loss, memory and utilisation."""

from collections.abc import Iterable, Sequence

from muster_analysis.live.words import metric_range
from muster_analysis.report.contents import measured
from muster_analysis.report.html.axes import count_ticks, time_ticks
from muster_analysis.report.html.charts import Chart, Series, chart
from muster_analysis.report.terminal.training_tables import gpu_name
from muster_proto.audit_pb2 import CurvePoint, LossCurve, Training
from muster_proto.metric_pb2 import Metric
from muster_proto.util import text

# The style sheet has a colour for each.
MOST_LINES = 8
# A loss that spans more than this factor would lie flat along a linear axis.
WIDE_RANGE = 200


def charts(training: Training, metrics: Iterable[Metric] = ()) -> list[Chart]:
    """Those that have any points."""
    gpus = [(gpu_name(training, gpu), gpu) for gpu in training.gpus]
    capacity = max((gpu.total_bytes for gpu in training.gpus), default=0)
    drawn = [
        _loss(training.loss),
        *(metric_chart([("", metric)]) for metric in metrics),
        _memory("GPU memory", [(name, gpu.memory) for name, gpu in gpus], capacity),
        _over_time("GPU utilisation", "%", [(n, gpu.utilisation) for n, gpu in gpus], 1, 100),
        _memory("Host memory", [(f"rank {r.rank}", r.host_memory) for r in training.ranks], 0),
    ]
    return [one for one in drawn if one]


def undrawn(training: Training, on_gpus: bool) -> list[str]:
    wanted = ["Loss", *(("GPU memory", "GPU utilisation") if on_gpus else ()), "Host memory"]
    drawn = {one.title for one in charts(training)}
    return [title for title in wanted if title not in drawn]


def metric_chart(named: Sequence[tuple[str, Metric]]) -> Chart | None:
    """One metric, of one job or of several."""
    if not any(metric.points for _, metric in named):
        return None
    # Values that come in a burst all get the same step.
    by_steps = all(
        metric.points[-1].step and 2 * len({p.step for p in metric.points}) > len(metric.points)
        for _, metric in named
        if metric.points
    )
    series = [
        Series(name, [(p.step if by_steps else p.number, measured(p, "value")) for p in one.points])
        for name, one in named
    ]
    first = named[0][1]
    remark = metric_range(first) if len(named) == 1 else ""
    return chart(first.name, remark, series, "steps" if by_steps else "values printed", count_ticks)


def is_wide(values: Sequence[float]) -> bool:
    return bool(values) and 0 < min(values) * WIDE_RANGE < max(values)


def _loss(curve: LossCurve) -> Chart | None:
    if not curve.points:
        return None
    by_samples = all(point.HasField("samples") for point in curve.points)
    points = [(p.samples if by_samples else p.step, measured(p, "loss")) for p in curve.points]
    values = [loss for _, loss in points if loss is not None]
    wide = is_wide(values)
    broken = [point.step for point in curve.points if not point.HasField("loss")]
    # The curve holds only a sample of the steps.
    broken = [curve.not_finite_from] if curve.HasField("not_finite_from") else broken
    remarks = [
        "" if curve.scaling_known else "its scale is unknown, so compare it with no other",
        curve.scaling,
        "log scale" if wide else "",
        f"not finite at step {broken[0]:,}" if broken else "",
    ]
    return chart(
        "Loss",
        "; ".join(filter(None, remarks)),
        [Series("", points)],
        "samples seen" if by_samples else "steps",
        count_ticks,
        logarithmic=wide,
    )


def _memory(
    title: str, curves: Sequence[tuple[str, Sequence[CurvePoint]]], capacity: int
) -> Chart | None:
    most = max((point.value for _, points in curves for point in points), default=0)
    unit, size = ("GiB", 2**30) if max(most, capacity) >= 2**30 else ("MiB", 2**20)
    unit += f", of {capacity / size:.3g}" if capacity else ""
    return _over_time(title, unit, curves, size, capacity / size)


def _over_time(
    title: str, unit: str, curves: Iterable[tuple[str, Sequence[CurvePoint]]], size: int, top: float
) -> Chart | None:
    kept = [(name, points) for name, points in curves if points]
    if not kept:
        return None
    if len(kept) > MOST_LINES:
        unit += f"; three of {text.counted(len(kept), 'curve')}"
        kept.sort(key=lambda curve: sum(point.value for point in curve[1]) / len(curve[1]))
        picks = {"highest": kept[-1], "median": kept[len(kept) // 2], "lowest": kept[0]}
        kept = [(f"{place}: {name}", points) for place, (name, points) in picks.items()]
    series = [Series(name, [(p.at_s, p.value / size) for p in points]) for name, points in kept]
    return chart(title, unit, series, "since launch", time_ticks, reach=(0, top))
