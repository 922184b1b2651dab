"""Two runs side by side, for the terminal and as JSON."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from muster_analysis.report import wall_clock
from muster_analysis.report.code_changes import FileChange
from muster_analysis.report.comparing import Comparison, Run, Value
from muster_analysis.report.contents import measured
from muster_analysis.report.terminal.findings import findings_lines
from muster_analysis.report.terminal.job import headline, state_colour
from muster_analysis.report.terminal.style import styled
from muster_analysis.report.terminal.table import Cell, heading, table_lines
from muster_analysis.report.view import View
from muster_proto.contract_json import SCHEMA, to_json
from muster_proto.util import text
from muster_proto.util.quantities import PART_NAMES, UNKNOWN, number, percent, seconds, size

# Two runs of the same job differ by about this much.
NOISE = 0.03

# For each figure, its key in JSON, and its name and format in the table.
_FIGURES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "samples_per_s": ("samples each second", number),
    "steady_samples_per_s": ("  without pauses", number),
    "step_s": ("step", seconds),
    **{part: (f"  {name}", seconds) for part, name in PART_NAMES.items()},
    "steps": ("steps", number),
    "run_s": ("launch to exit", seconds),
    "gpu_utilisation": ("GPU utilisation", percent),
    "gpu_peak_bytes": ("most GPU memory", size),
    "host_peak_bytes": ("most host memory of a rank", size),
}
_COLLECTIVES_SHOWN = 6
_FILES_SHOWN = 40
_DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def comparison_json(comparison: Comparison, code: list[FileChange] | None = None) -> dict[str, Any]:
    """`code` is None unless both jobs have a snapshot."""
    return {
        "schema": SCHEMA,
        "findings": [to_json(found) for found in comparison.findings],
        "a": _run_json(comparison.a),
        "b": _run_json(comparison.b),
        "speed_up": comparison.speed_up,
        "scaling_efficiency": comparison.scaling_efficiency,
        "gap": comparison.gap and asdict(comparison.gap),
        "differences": [asdict(difference) for difference in comparison.differences],
        "code": code and [asdict(change) for change in code],
        "loss": [asdict(stretch) for stretch in comparison.loss],
        "caveats": comparison.caveats,
    }


def comparison_lines(
    comparison: Comparison, view: View, code: list[FileChange] | None = None
) -> Iterator[str]:
    for run in (comparison.a, comparison.b):
        line = styled(f"{run.label}: {headline(run.report, view)}", state_colour(run.report.job))
        yield line + (styled(f"; found {', '.join(run.alarms)}", "yellow") if run.alarms else "")
    yield ""
    yield styled(_speed(comparison), bold=True)
    yield from map(styled, _where_time_went(comparison))
    for run in (comparison.a, comparison.b):
        if pauses := wall_clock.pauses_in_words(run.training):
            yield styled(f"{run.label} spends {pauses}.")
    if comparison.findings:
        yield ""
        yield from findings_lines(comparison.findings, view)
    differences = [(d.name, shown(d.a), shown(d.b)) for d in comparison.differences]
    losses = [(f"{s.start:,} to {s.end:,}", _loss(s.a), _loss(s.b)) for s in comparison.loss]
    sections = {
        "Measured": list(_measurements(comparison.a, comparison.b)),
        "Wall clock": _wall_clocks(comparison.a, comparison.b),
        "Collectives in a step": _collectives(comparison.a, comparison.b),
        "What differed": differences,
        "Mean loss by samples seen": losses,
    }
    rows: list[Sequence[Cell]] = []
    for title, section in sections.items():
        rows += [[""], heading(title, "A", "B"), *section] if section else []
    yield from table_lines(rows, view.columns)
    yield from _code_lines(code or [])
    remarks = comparison.caveats + ([] if differences else ["The two plans are the same."])
    remarks += ["The code is the same."] if code == [] else []
    if remarks:
        yield ""
        yield from map(styled, remarks)


def _code_lines(code: list[FileChange]) -> Iterator[str]:
    for file in code[:_FILES_SHOWN]:
        yield from [""] if file.diff or file is code[0] else []
        yield styled(f"{file.change}: {text.one_line(file.path)}", bold=True)
        yield from (styled(f"  {line}", _DIFF_COLOURS.get(line[:1])) for line in file.diff)
    if rest := len(code[_FILES_SHOWN:]):
        yield styled(f"and {text.counted(rest, 'more file')}, which --json lists")


def _run_json(run: Run) -> dict[str, Any]:
    return {
        "job": to_json(run.report.job),
        "provenance": to_json(run.report.provenance),
        "ranks": run.ranks,
        "gpus": run.gpus,
        **_figures(run),
        "wall_clock": [to_json(part) for part in run.training.wall_clock],
        "collectives": [to_json(source) for source in run.training.collectives],
        "found": run.alarms,
    }


def _figures(run: Run) -> dict[str, float | None]:
    attempt, training = run.attempt, run.training
    busy = [gpu.utilisation_percent for gpu in training.gpus if gpu.HasField("utilisation_percent")]
    ran = attempt.launched_at and attempt.ended_at
    return {
        "samples_per_s": measured(training, "samples_per_s"),
        "steady_samples_per_s": measured(training, "steady_samples_per_s"),
        "step_s": training.step.total_s or None,
        **{part: measured(training.step, part) for part in PART_NAMES},
        "steps": training.steps or None,
        "run_s": round(attempt.ended_at - attempt.launched_at, 3) if ran else None,
        "gpu_utilisation": sum(share / 100 / len(busy) for share in busy) if busy else None,
        "gpu_peak_bytes": max((gpu.peak_bytes for gpu in training.gpus), default=0) or None,
        "host_peak_bytes": max((r.host_memory_bytes for r in training.ranks), default=0) or None,
    }


def _speed(comparison: Comparison) -> str:
    a, b = comparison.a, comparison.b
    where = "" if _size(a) == _size(b) else f", on {_size(b)} against {_size(a)}"
    if (speed_up := comparison.speed_up) is None:
        old, new = a.training.step.total_s, b.training.step.total_s
        if old <= 0 or new <= 0:
            return "The speed-up is unknown."
        return f"The speed-up is unknown. B's step takes {new / old:.2f} times as long{where}."
    pace = "about" if abs(speed_up - 1) < NOISE else f"{number(speed_up)} times"
    efficiency = comparison.scaling_efficiency
    scaling = "" if efficiency is None else f": scaling efficiency {percent(efficiency)}"
    return f"B trains {pace} as fast as A{where}{scaling}."


def _size(run: Run) -> str:
    return text.counted(run.devices, "GPU" if run.gpus else "CPU rank")


def _where_time_went(comparison: Comparison) -> Iterator[str]:
    gap = comparison.gap
    if gap is None or abs(gap.extra_s) < NOISE * gap.expected_s:
        return
    device = "GPU" if comparison.b.gpus else "rank"
    yield (
        f"At A's pace for each {device}, B's step would take {seconds(gap.expected_s)}; "
        f"it takes {seconds(gap.expected_s + gap.extra_s)}."
    )
    changes = [
        f"{seconds(abs(extra))} {'more' if extra > 0 else 'less'} {PART_NAMES[part]}"
        for part, extra in sorted(gap.parts.items(), key=lambda item: -abs(item[1]))
        if abs(extra) >= 0.1 * abs(gap.extra_s)
    ]
    if changes:
        yield f"Where the time went: {', '.join(changes)}."


def _wall_clocks(a: Run, b: Run) -> list[tuple[str, str, str]]:
    def spent(run: Run, kind: str) -> str:
        time_s = wall_clock.seconds_in(run.training, kind)
        return seconds(time_s) if time_s else "none seen" if run.training.wall_clock else UNKNOWN

    seen = {part.kind for run in (a, b) for part in run.training.wall_clock}
    kinds = {kind: name for kind, name in wall_clock.KINDS.items() if kind in seen}
    return [(name, spent(a, kind), spent(b, kind)) for kind, name in kinds.items()]


def _measurements(a: Run, b: Run) -> Iterator[tuple[str, str, str]]:
    old, new = _figures(a), _figures(b)
    for key, (name, written) in _FIGURES.items():
        applies = bool(a.gpus or b.gpus) or not key.startswith("gpu_")
        if applies and (a.training.steps or b.training.steps or key == "run_s"):
            yield name, written(old[key]), written(new[key])


def _collectives(a: Run, b: Run) -> list[tuple[str, str, str]]:
    """By name alone, since a line's number changes when the script is edited between runs."""
    both = sorted((*a.training.collectives, *b.training.collectives), key=lambda s: -s.time_s)
    names = list(dict.fromkeys(source.name for source in both))[:_COLLECTIVES_SHOWN]
    return [(name, _cost(a, name), _cost(b, name)) for name in names]


def _cost(run: Run, name: str) -> str:
    sources = [source for source in run.training.collectives if source.name == name]
    if not sources:
        return "none seen" if run.training.steps else UNKNOWN
    calls = number(sum(source.calls_per_step for source in sources))
    if not all(source.HasField("time_s") for source in sources):
        return f"{calls}, time {UNKNOWN}"
    return f"{calls} in {seconds(sum(source.time_s for source in sources))}"


def shown(value: Value) -> str:
    if isinstance(value, float):
        return f"{value:g}"
    return UNKNOWN if value is None else str(value)


def _loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}"
