"""An attempt's training, for the terminal."""

from collections.abc import Iterable, Iterator

from muster_analysis.findings.training_codes import TRAINING_CODES
from muster_analysis.live.words import metric_range
from muster_analysis.report.contents import measured
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import heading, table_lines
from muster_analysis.report.terminal.training_tables import settings, tables
from muster_analysis.report.view import View
from muster_proto.audit_pb2 import Training
from muster_proto.job_pb2 import Report
from muster_proto.metric_pb2 import Metric
from muster_proto.util import text
from muster_proto.util.quantities import PART_NAMES, number, percent, seconds

BRIEF_ROWS = 8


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
    for table in reversed(tables(training, view)):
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
    ends = [
        f"{number(point.loss) if point.HasField('loss') else 'not finite'} at step {point.step:,}"
        for point in (curve.points[0], curve.points[-1])
    ]
    scaling = curve.scaling if curve.scaling_known else f"of unknown scale: {curve.scaling}"
    return ", ".join(dict.fromkeys(ends)) + (f" ({scaling})" if scaling else "")
