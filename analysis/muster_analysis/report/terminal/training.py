"""An attempt's training, for the terminal."""

from collections.abc import Iterable, Iterator

from muster_analysis.findings.training_codes import TRAINING_CODES
from muster_analysis.live.words import metric_range
from muster_analysis.report import wall_clock
from muster_analysis.report.contents import measured
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import heading, table_lines
from muster_analysis.report.terminal.training_tables import settings, tables, wall_clock_table
from muster_analysis.report.view import View
from muster_proto.audit_pb2 import LossPoint, Training
from muster_proto.job_pb2 import Report
from muster_proto.metric_pb2 import Metric
from muster_proto.util import text
from muster_proto.util.quantities import PART_NAMES, number, percent, seconds

BRIEF_ROWS = 8
NO_FIGURES = "no step of a torch.optim optimizer was seen, or the audit was off"


def pace(training: Training) -> str:
    """Such as "128 steps of 31 ms (data wait 2%, compute 95%), 258 samples/s"."""
    step = training.step
    line = f"{training.steps:,} step{'s' * (training.steps != 1)}"
    if step.total_s > 0:
        line += f" of {seconds(step.total_s)}"
        known = [(name, getattr(step, f)) for f, name in PART_NAMES.items() if measured(step, f)]
        if len(known) > 1:
            line += f" ({', '.join(f'{n} {percent(part / step.total_s)}' for n, part in known)})"
    if training.HasField("samples_per_s"):
        line += f", {number(training.samples_per_s)} samples/s"
    if pauses := wall_clock.pauses_in_words(training):
        line += f"; {pauses}"
    if training.earlier:
        line += f"; the last of {len(training.earlier) + 1} trainings"
    return line


def closing_words(report: Report) -> Iterator[str]:
    """For the end of a run, by when the warnings may have scrolled far away."""
    if report.attempts and report.attempts[-1].training.steps:
        yield pace(report.attempts[-1].training)
    for metric in report.attempts[-1].metrics if report.attempts else ():
        yield f"{metric.name}: {metric_range(metric)}"
    if codes := dict.fromkeys(f.code for f in report.findings if f.code in TRAINING_CODES):
        yield f"warned of {', '.join(codes)}; `muster report {report.job.id}` has the details"


def training_lines(
    training: Training, metrics: Iterable[Metric], view: View, *, full: bool
) -> Iterator[str]:
    followed = [styled(f"  {metric.name}: {metric_range(metric)}") for metric in metrics]
    if not training.steps:
        yield from followed
        return
    yield styled("training: ", bold=True) + styled(pace(training))
    batch = "Global batch", number(measured(training, "global_batch"))
    for name, value in (batch, *settings(training)[1:], ("Loss", _loss(training))):
        yield styled(f"  {name.lower()}: {value}")
    yield from followed
    clock = wall_clock_table(training, view)
    for table in (*[clock] * bool(clock.rows), *reversed(tables(training, view))):
        hidden = 0 if full else max(len(table.rows) - BRIEF_ROWS, 0)
        rows = table.rows[: len(table.rows) - hidden]
        yield ""
        yield from (f"  {line}" for line in table_lines([heading(*table.headings), *rows]))
        if hidden:
            yield styled(f"  and {text.counted(hidden, 'more row')}", dim=True)


def _loss(training: Training) -> str:
    curve = training.loss
    if not curve.points:
        return number(None)
    points = list(curve.points)
    ends = [_point(points[0]), _point(points[-1])]
    if curve.HasField("not_finite_from"):
        good = [p for p in points if p.step < curve.not_finite_from and p.HasField("loss")]
        # A script that goes back to a checkpoint has a finite loss again.
        after = [p for p in points[-1:] if p.step > curve.not_finite_from and p.HasField("loss")]
        ends = [
            *map(_point, good[:1] + good[-1:]),
            f"not finite from step {curve.not_finite_from:,}",
            *map(_point, after),
        ]
    scaling = curve.scaling if curve.scaling_known else f"of unknown scale: {curve.scaling}"
    return ", ".join(dict.fromkeys(ends)) + (f" ({scaling})" if scaling else "")


def _point(point: LossPoint) -> str:
    value = number(point.loss) if point.HasField("loss") else "not finite"
    return f"{value} at step {point.step:,}"
