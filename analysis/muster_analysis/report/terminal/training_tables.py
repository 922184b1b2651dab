"""A training's numbers as rows of text."""

from dataclasses import dataclass

from muster_analysis.report import wall_clock
from muster_analysis.report.contents import measured
from muster_analysis.report.view import View
from muster_proto.audit_pb2 import CollectiveSource, GpuUse, Training
from muster_proto.util.quantities import PART_NAMES, UNKNOWN, number, percent, seconds, size


@dataclass(frozen=True)
class Table:
    title: str
    headings: list[str]
    rows: list[list[str]]


def settings(training: Training) -> list[tuple[str, str]]:
    rate = measured(training, "learning_rate")
    shapes = list(dict.fromkeys(rank.batch_shape for rank in training.ranks if rank.batch_shape))
    largest = [rank.largest_batch_shape for rank in training.ranks]
    larger = list(dict.fromkeys(shape for shape in largest if shape and shape not in shapes))
    return [
        ("Steps", number(training.steps)),
        ("Steps in an epoch", number(measured(training, "steps_per_epoch"))),
        ("Batches in a step", number(measured(training, "accumulation"))),
        ("Learning rate", UNKNOWN if rate is None else f"{rate:g}"),
        ("Optimizer", training.optimizer or UNKNOWN),
        *([("Parallelism", training.parallelism)] if training.parallelism else []),
        ("Usual batch", _some(shapes) or UNKNOWN),
        *([("Largest batch", _some(larger))] if larger else []),
    ]


def tables(training: Training, view: View) -> list[Table]:
    """Those that have any rows."""
    every = _earlier(training), _collectives(training, view), _gpus(training), _ranks(training)
    return [table for table in every if table.rows]


def wall_clock_table(training: Training, view: View) -> Table:
    rows = [
        [
            wall_clock.name_of(part, view),
            seconds(part.seconds),
            percent(share),
            number(part.count) if part.HasField("count") else "",
        ]
        for part, share in wall_clock.shares(training)
    ]
    return Table("Where the time went", ["Wall clock", "Time", "Share", "Count"], rows)


def gpu_name(training: Training, gpu: GpuUse) -> str:
    one_node = all(other.node == gpu.node for other in training.gpus)
    return f"GPU {gpu.index}" if one_node else f"{gpu.node} GPU {gpu.index}"


def _some(shapes: list[str]) -> str:
    return "; ".join(shapes[:2]) + ("; and others" if shapes[2:] else "")


def _earlier(training: Training) -> Table:
    rows = [
        [
            str(place),
            number(one.steps),
            seconds(measured(one, "step_s")),
            f"{one.learning_rate:g}" if one.HasField("learning_rate") else UNKNOWN,
        ]
        for place, one in enumerate(training.earlier, 1)
    ]
    return Table("Earlier trainings", ["Earlier training", "Steps", "Step", "Learning rate"], rows)


def _collectives(training: Training, view: View) -> Table:
    def row(source: CollectiveSource) -> list[str]:
        time, step = measured(source, "time_s"), training.step.total_s
        line = f" at {view.short_path(source.file)}:{source.line}" if source.file else ""
        share = time / step if time is not None and step > 0 else None
        return [source.name + line, number(source.calls_per_step), seconds(time), percent(share)]

    headings = ["Source", "Calls", "Time", "Of the step"]
    return Table("Collectives in a step", headings, [row(s) for s in training.collectives])


def _gpus(training: Training) -> Table:
    rows = [
        [
            gpu_name(training, gpu),
            size(measured(gpu, "peak_bytes")),
            size(measured(gpu, "total_bytes")),
            percent(gpu.utilisation_percent / 100 if gpu.HasField("utilisation_percent") else None),
        ]
        for gpu in training.gpus
    ]
    return Table("Each GPU", ["GPU", "Most memory", "Capacity", "Utilisation"], rows)


def _ranks(training: Training) -> Table:
    on_gpus = any(rank.HasField("gpu") for rank in training.ranks)
    rows = [
        [
            str(rank.rank),
            *(seconds(measured(rank.step, part)) for part in PART_NAMES),
            *(number(measured(rank, f)) for f in ("samples_per_s", "loader_workers", "cpu_cores")),
            size(measured(rank, "host_memory_bytes")),
            *[number(measured(rank, "gpu")), size(measured(rank, "gpu_allocated_bytes"))] * on_gpus,
        ]
        for rank in training.ranks
    ]
    headings = [
        "Rank",
        *(name.capitalize() for name in PART_NAMES.values()),
        *("Samples/s", "Loader workers", "Busy cores", "Host memory"),
        *["GPU", "GPU tensors"] * on_gpus,
    ]
    return Table("Each rank", headings, rows)
