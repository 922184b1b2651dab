"""What differs between two runs, A and B. None is a value that could not be measured."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from muster_analysis.findings import NOTE, WARNING, finding
from muster_analysis.report.contents import measured, origins, trained_attempt
from muster_proto import hardware_pb2 as hw
from muster_proto.audit_pb2 import LossCurve, Training
from muster_proto.finding_pb2 import Finding
from muster_proto.job_pb2 import Attempt, Report
from muster_proto.links import cell_of, ends, nominal_gbps
from muster_proto.util import text

# Less than this comes from rounding a batch that is divided among the ranks.
GROWN = 1.1
# Schedules of different lengths miss their common peak by a little.
SAME_RATE = 0.02
LOSS_STRETCHES = 5

PARTS = ("data_s", "compute_s", "peers_s")
# The other reasons why more ranks learn less.
_RIVAL_CAUSES = ("replicas-diverged", "data-duplicated", "epoch-order-repeats")

Value = str | float | None


@dataclass(frozen=True)
class Run:
    """One side: the attempt that stands for a job, and what was measured in it."""

    label: str
    report: Report
    attempt: Attempt

    @property
    def training(self) -> Training:
        return self.attempt.training

    @property
    def ranks(self) -> int:
        return self.training.world_size or sum(node.ranks for node in self.attempt.nodes)

    @property
    def gpus(self) -> int:
        """Those at work. A lone rank is shown every GPU, and most such scripts use one."""
        given = sum(len(node.gpus) for node in self.attempt.nodes)
        return given if self.training.parallelism == "DataParallel" else min(given, self.ranks)

    @property
    def devices(self) -> int:
        return self.gpus or self.ranks

    @property
    def alarms(self) -> list[str]:
        return list(dict.fromkeys(f.code for f in self.report.findings if f.severity > NOTE))


@dataclass(frozen=True)
class Difference:
    name: str
    a: Value
    b: Value


@dataclass(frozen=True)
class Gap:
    """B's step against the step that B would have if each device worked at A's pace."""

    expected_s: float
    # Negative where B does better.
    extra_s: float
    # The same for each of PARTS that both runs measured.
    parts: dict[str, float]


@dataclass(frozen=True)
class Stretch:
    """The mean losses while the samples seen went from `start` to `end`. None is NaN or inf."""

    start: int
    end: int
    a: float | None
    b: float | None


@dataclass(frozen=True)
class Comparison:
    a: Run
    b: Run
    # B's samples each second over A's, with the pauses between steps.
    speed_up: float | None
    # The larger run's speed for each device over the smaller's; None at equal sizes.
    scaling_efficiency: float | None
    gap: Gap | None
    differences: list[Difference]
    loss: list[Stretch]
    # What could not be compared, and why.
    caveats: list[str]
    findings: list[Finding]


def compare(first: Report, second: Report) -> Comparison:
    a, b = _run("A", first), _run("B", second)
    speed_up = _ratio(_rate(b, a), _rate(a, b))
    obstacles = [reason for run in (a, b) if (reason := _loss_obstacle(run))]
    loss = [] if obstacles else _stretches(a.training.loss, b.training.loss)
    caveats = list(_caveats(a, b))
    if not loss and a.training.steps and b.training.steps:
        reasons = " and ".join(obstacles) or "the curves share no range of samples"
        caveats.append(f"The losses are not compared: {reasons}.")
    findings = list(_batch_scaled(a, b, loss))
    if simulated := [run.label for run in (a, b) if run.report.job.simulated]:
        summary = f"{' and '.join(simulated)} had simulated GPUs, so the speeds are the CPU's"
        findings.append(finding("simulated", NOTE, summary))
    facts = zip(_facts(a).items(), _facts(b).values(), strict=True)
    differences = [Difference(name, x, y) for (name, x), y in facts if x != y]
    efficiency = _efficiency(a, b, speed_up)
    return Comparison(a, b, speed_up, efficiency, _gap(a, b), differences, loss, caveats, findings)


def facts_of(report: Report) -> dict[str, Value]:
    return _facts(_run("", report))


def _run(label: str, report: Report) -> Run:
    return Run(label, report, trained_attempt(report))


def _rate(run: Run, other: Run) -> float:
    """A report with no wall clock has a rate without pauses, which only its like can be set by."""
    training = run.training
    if other.training.wall_clock or not training.steady_samples_per_s:
        return training.samples_per_s
    return training.steady_samples_per_s


def _ratio(over: float, under: float) -> float | None:
    return over / under if over > 0 and under > 0 and 1e-12 < over / under < 1e12 else None


def _growth(a: Run, b: Run) -> float | None:
    """B's devices over A's, unless that would set GPUs against CPU ranks."""
    return _ratio(b.devices, a.devices) if bool(a.gpus) == bool(b.gpus) else None


def _efficiency(a: Run, b: Run, speed_up: float | None) -> float | None:
    growth = _growth(a, b)
    if speed_up is None or growth is None or growth == 1:
        return None
    return speed_up / growth if growth > 1 else growth / speed_up


def _gap(a: Run, b: Run) -> Gap | None:
    old, new = a.training.step, b.training.step
    work, growth = _ratio(b.training.global_batch, a.training.global_batch), _growth(a, b)
    if work is None or growth is None or not _ratio(new.total_s, old.total_s):
        return None
    scale = work / growth
    parts = {
        part: after - before * scale
        for part in PARTS
        if (before := measured(old, part)) is not None
        and (after := measured(new, part)) is not None
    }
    return Gap(old.total_s * scale, new.total_s - old.total_s * scale, parts)


def _caveats(a: Run, b: Run) -> Iterator[str]:
    for run in (a, b):
        if not run.report.attempts:
            yield f"{run.label} has launched no rank."
        elif not run.training.steps:
            yield f"{run.label} has no measured step: it took none, or ran without the audit."
        elif run.training.step.total_s <= 0:
            yield f"{run.label} took too few steps to be timed."
        elif not run.training.global_batch:
            yield f"{run.label}'s samples could not be counted, so its work in a step is unknown."
        elif not run.training.wall_clock and (a.training.wall_clock or b.training.wall_clock):
            yield f"{run.label}'s pauses were not measured, so the speed-up leaves out both runs'."
        if earlier := len(run.training.earlier):
            yield f"{run.label}'s figures are those of the last of its {earlier + 1} trainings."
        if len(run.report.attempts) > 1:
            yield f"{run.label}'s figures are those of attempt {run.attempt.number}."


def _batch_scaled(a: Run, b: Run, loss: Sequence[Stretch]) -> Iterator[Finding]:
    """Whichever run is named first. More ranks alone prove nothing: a script may divide its
    batch or its accumulation among them."""
    small, large = sorted((a, b), key=lambda run: run.training.global_batch)
    old, new = small.training, large.training
    growth = _ratio(new.global_batch, old.global_batch)
    rate = _unraised_rate(old, new)
    same_optimizer = len({old.optimizer, new.optimizer} - {""}) <= 1
    if growth is None or growth < GROWN or not (rate and same_optimizer):
        return
    steps = f"it takes {1 / growth:.0%} of the steps for the same samples"
    if old.steps_per_epoch > new.steps_per_epoch > 0:
        steps = f"an epoch has {new.steps_per_epoch} steps instead of {old.steps_per_epoch}"
    summary = (
        f"{large.label}'s global batch is {new.global_batch} against {small.label}'s "
        f"{old.global_batch} at {rate}, so {steps}"
    )
    remedy = (
        f"To train as {small.label} does, divide each rank's batch or its accumulation by "
        f"{growth:.3g}. Or keep the batch and raise the learning rate: try "
        f"{old.learning_rate * growth:.3g} for SGD or {old.learning_rate * growth**0.5:.3g} for "
        "Adam, with a warm-up. Compare losses at equal numbers of samples, not of steps."
    )
    evidence = [_batch_recipe(a), _batch_recipe(b)]
    if loss and (last := loss[-1]).a is not None and last.b is not None:
        evidence.append(f"loss near {last.end:,} samples: {last.a:.4g} in A, {last.b:.4g} in B")
    if rivals := [code for code in _RIVAL_CAUSES if code in large.alarms]:
        evidence.append(f"{large.label} also has {', '.join(rivals)}: cure that first")
    else:
        evidence.append(f"not found in {large.label}: {', '.join(_RIVAL_CAUSES)}")
    yield finding("batch-scaled", WARNING, summary, remedy=remedy, evidence=evidence)


def _unraised_rate(old: Training, new: Training) -> str:
    """The learning rate in words, or nothing if it is unknown or was changed on purpose."""
    change, steps = _ratio(new.learning_rate, old.learning_rate), _ratio(new.steps, old.steps)
    if change is not None and abs(change - 1) <= SAME_RATE:
        return f"the same learning rate ({new.learning_rate:g})"
    # With fewer steps, a run can end before the same warm-up has reached its peak.
    if change is not None and steps is not None and steps * (1 + SAME_RATE) < change < 1:
        return f"a learning rate that reached only {new.learning_rate:g} of {old.learning_rate:g}"
    return ""


def _batch_recipe(run: Run) -> str:
    passes = run.training.accumulation
    accumulated = f", accumulated over {passes} batches each" if passes > 1 else ""
    ranks = text.counted(run.ranks, "rank")
    return f"{run.label}: {run.training.global_batch} samples in a step, on {ranks}{accumulated}"


def _loss_obstacle(run: Run) -> str:
    curve = run.training.loss
    if not curve.points:
        return f"{run.label} has no loss curve"
    if not curve.scaling_known:
        why = f" ({curve.scaling})" if curve.scaling else ""
        return f"the scale of {run.label}'s is unknown{why}"
    if not all(point.HasField("samples") for point in curve.points):
        return f"the samples that {run.label} saw are unknown"
    if run.attempt.number > 1:
        return f"{run.label} restarted, perhaps from a checkpoint"
    return ""


def _stretches(a: LossCurve, b: LossCurve) -> list[Stretch]:
    """Means over the range that both runs covered, since one batch's loss is mostly noise."""
    first = max(a.points[0].samples, b.points[0].samples)
    span = min(a.points[-1].samples, b.points[-1].samples) - first
    if span <= 0:
        return []
    marks = sorted({first + span * n // LOSS_STRETCHES for n in range(LOSS_STRETCHES + 1)})
    return [
        Stretch(start, end, _mean_loss(a, start, end), _mean_loss(b, start, end))
        for start, end in itertools.pairwise(marks)
    ]


def _mean_loss(curve: LossCurve, start: int, end: int) -> float | None:
    """Of the line through the points, so that it does not matter how densely they lie."""
    mean = 0.0
    for left, right in itertools.pairwise(curve.points):
        low, high = max(left.samples, start), min(right.samples, end)
        if low >= high:
            continue
        if not (left.HasField("loss") and right.HasField("loss")):
            return None
        along = ((low + high) / 2 - left.samples) / (right.samples - left.samples)
        mean += (left.loss * (1 - along) + right.loss * along) * ((high - low) / (end - start))
    return mean


def _facts(run: Run) -> dict[str, Value]:
    """What the plan and the script chose, as opposed to what came of it."""
    nodes, training = run.attempt.nodes, run.training
    gpus = [gpu for node in nodes for gpu in node.machine.gpus if gpu.index in node.gpus]
    links = [k for node in nodes for k in node.machine.links if set(ends(k)) <= set(node.gpus)]
    farthest = cell_of(min(links, key=nominal_gbps)) if links else None
    most = max((len(node.gpus) for node in nodes), default=0)
    passed = [r for r in run.attempt.rehearsals if r.outcome == hw.REHEARSAL_OUTCOME_PASSED]
    return {
        "command": run.report.job.command or None,
        **origins(run.report),
        "nodes": _distinct(sorted(node.name for node in nodes)),
        "ranks": run.ranks or None,
        "GPUs": _distinct(text.spans(node.gpus) or "none" for node in nodes),
        "GPU model": _distinct(gpu.model for gpu in gpus) if most else "none",
        "driver": _distinct(node.machine.driver for node in nodes) if most else "none",
        "farthest link": farthest if most > 1 else "none",
        "variables": _distinct(text.settings(node.env) or "none" for node in nodes),
        "transports": _distinct(passed[-1].transports) if passed else None,
        "CPU cores": sum(node.machine.cpus for node in nodes) or None,
        "parallelism": measured(training, "parallelism"),
        "optimizer": measured(training, "optimizer"),
        "learning rate": measured(training, "learning_rate"),
        "global batch": measured(training, "global_batch"),
        "accumulation": measured(training, "accumulation"),
        "steps in an epoch": measured(training, "steps_per_epoch"),
        "batch": measured(training.ranks[0], "batch_shape") if training.ranks else None,
        "loader workers": measured(training.ranks[0], "loader_workers") if training.ranks else None,
    }


def _distinct(values: Iterable[str]) -> str | None:
    return "; ".join(dict.fromkeys(filter(None, values))) or None
