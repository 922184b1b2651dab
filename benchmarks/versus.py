"""Muster beside plain torchrun, in alternation, on the same script.

`python benchmarks/versus.py PART [RUNS]` runs one of start, steps, restarts and commands.
"""

import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from common import (
    MUSTER,
    Figure,
    Row,
    at_least,
    at_most,
    cpu_s,
    run_part,
    single,
    spread,
    timed,
    workplace,
)

JOB = str(Path(__file__).with_name("jobs") / "paced.py")
MACHINE = str(Path(__file__).parents[1] / "examples/four-1080ti.yaml")
TORCHRUN = [str(Path(MUSTER).with_name("torchrun")), "--standalone", "--nproc-per-node=2"]
# Simulated, so that the survey and the cached plan are on the path.
MUSTER_RUN = [MUSTER, "run", "--gpus=2", f"--simulate={MACHINE}"]
# The audit looks at every step at first, and at few later.
DENSE_STEPS = 128
FAULTS = ["80:hang", "180:crash", "280:hang", "380:crash", "480:hang"]


@dataclass
class Run:
    began: float
    ended: float
    events: list[dict]

    def times(self, event: str) -> list[float]:
        return [entry["at"] for entry in self.events if entry["event"] == event]

    @property
    def weights(self) -> set[str]:
        return {entry["weights"] for entry in self.events if "weights" in entry}


def measure() -> list[Row]:
    return [*start(), *steps(), *restarts(), *commands()]


def start(runs: int = 15) -> list[Row]:
    with workplace() as folder:
        pairs = _alternate(folder, runs, lambda launcher: run(folder, launcher, 3))
    first = [[max(r.times("collective")) - r.began for r in side] for side in pairs]
    last = [[r.ended - max(r.times("last step")) for r in side] for side in pairs]
    return [
        Row("Command to first collective", at_most(0.8, "times"), ratio(*first)),
        Row("Last step to exit", at_most(0.3, "s more"), difference(*last)),
    ]


def steps(runs: int = 9, count: int = 1000) -> list[Row]:
    def steady(launcher: Sequence[str]) -> tuple[float, ...]:
        taken = []

        def sample(process: psutil.Process) -> None:
            _wait_for_steps(folder, process)
            time.sleep(2)
            before = time.monotonic(), cpu_s(process)
            time.sleep(count * 0.015)
            taken.append((cpu_s(process) - before[1]) / (time.monotonic() - before[0]))
            taken.append(_own_megabytes(process))

        result = run(folder, launcher, count, meanwhile=sample)
        rate = (count - 1) / (max(result.times("last step")) - max(result.times("first step")))
        ends = next(entry["ends"] for entry in result.events if "ends" in entry)
        lengths = [1000 * (after - before) for before, after in itertools.pairwise(ends)]
        early, late = map(statistics.median, (lengths[:DENSE_STEPS], lengths[DENSE_STEPS:]))
        return rate, 1000 * taken[0] / rate, taken[1], early, late

    with workplace() as folder:
        ours, theirs = (list(zip(*side, strict=True)) for side in _alternate(folder, runs, steady))
    return [
        Row("Steps each second", at_least(0.998, "times"), ratio(ours[0], theirs[0], "")),
        Row("The median of the first 128 steps", None, difference(ours[3], theirs[3], "ms")),
        Row("The median of the later ones", None, difference(ours[4], theirs[4], "ms")),
        Row("CPU time of every process, for each step", None, difference(ours[1], theirs[1], "ms")),
        Row("Muster's own processes", at_most(150, "MB"), spread(ours[2], "MB", 0)),
    ]


def restarts(runs: int = 1) -> list[Row]:
    with workplace() as folder:
        undisturbed = run(folder, TORCHRUN, 600).weights
        ours, theirs = _alternate(
            folder,
            runs,
            lambda launcher: run(folder, [*launcher, "--max-restarts=5"], 600, *FAULTS),
        )
    recoveries = [
        min(at for at in result.times("first step") if at > fault) - fault
        for result in ours
        for fault, planted in zip(result.times("fault"), FAULTS, strict=True)
        if planted.endswith("hang")
    ]
    changed = sum(result.weights != undisturbed for result in ours)
    took = ([result.ended - result.began for result in side] for side in (ours, theirs))
    return [
        Row("A proven hang to the restarted job's first step", at_most(3.5), spread(recoveries)),
        Row("A job with three hangs and two crashes", at_most(0.333, "times"), ratio(*took)),
        Row("Its runs whose final weights differ", at_most(0, ""), single(changed, "", 0)),
    ]


def commands(runs: int = 15) -> list[Row]:
    with workplace() as folder:
        run(folder, MUSTER_RUN, 1)
        return [
            Row(
                f"`muster {word}`",
                at_most(limit_s),
                spread([timed(folder, word) for _ in range(runs)]),
            )
            for word, limit_s in (("--help", 0.2), ("ps", 0.5))
        ]


def run(
    folder: Path, launcher: Sequence[str], *arguments: object, meanwhile: Callable | None = None
) -> Run:
    for name in ("events", "checkpoint"):
        (folder / name).unlink(missing_ok=True)
    began = time.time()
    with open(folder / "output", "wb") as output:
        process = psutil.Popen(
            [*launcher, JOB, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"MUSTER_HOME": str(folder / "home")},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    if meanwhile:
        meanwhile(process)
    code, ended = process.wait(), time.time()
    if code:
        raise RuntimeError(f"{launcher} exited with {code}:\n{(folder / 'output').read_text()}")
    return Run(began, ended, list(map(json.loads, (folder / "events").read_text().splitlines())))


def ratio(ours: Sequence[float], theirs: Sequence[float], unit: str = "s") -> Figure:
    times = statistics.median(ours) / statistics.median(theirs)
    return single(times, "times", 3, _beside(ours, theirs, unit))


def difference(ours: Sequence[float], theirs: Sequence[float], unit: str = "s") -> Figure:
    more = statistics.median(ours) - statistics.median(theirs)
    return single(more, f"{unit} more", 2, _beside(ours, theirs, unit))


def _beside(ours: Sequence[float], theirs: Sequence[float], unit: str) -> str:
    return f"Muster {spread(ours, unit).words}; torchrun {spread(theirs, unit).words}"


def _alternate(folder: Path, runs: int, once: Callable) -> tuple[list, list]:
    """Each goes first in turn, after a run that warms every cache."""
    sides = ((MUSTER_RUN, []), (TORCHRUN, []))
    for launcher, _ in sides:
        run(folder, launcher, 1)
    for number in range(runs):
        for launcher, results in sides[:: 1 if number % 2 else -1]:
            results.append(once(launcher))
    return sides[0][1], sides[1][1]


def _wait_for_steps(folder: Path, process: psutil.Popen) -> None:
    events = folder / "events"
    while process.poll() is None and not (events.exists() and "first step" in events.read_text()):
        time.sleep(0.1)


def _own_megabytes(process: psutil.Process) -> float:
    """Resident, of everything that has not loaded torch, as torchrun and the ranks have."""
    family = [process, *process.children(recursive=True)]
    own = [p for p in family if "libtorch" not in Path(f"/proc/{p.pid}/maps").read_text()]
    return sum(member.memory_info().rss for member in own) / 1e6


if __name__ == "__main__":
    run_part(start, steps, restarts, commands)
