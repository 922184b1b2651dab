"""Muster beside plain torchrun, in alternation, on the same script.

`python benchmarks/versus.py PART [RUNS]` runs one of start, young_rate, lasting_rate, controls,
steps, recovery, restarts and commands.
"""

import contextlib
import itertools
import json
import os
import signal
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
# The audit looks at every step at first, then at ever fewer, and in the end at one in 64.
DENSE_STEPS, FADED_STEPS = 128, 2048
STEP_S = 0.02
TURN_S = 2.0
FAULTS = ["80:hang", "180:crash", "280:hang", "380:crash", "480:hang"]


def launchers(ranks: int = 2) -> tuple[list[str], list[str]]:
    """Muster's is simulated, so that the survey and the cached plan are on the path."""
    torchrun = str(Path(MUSTER).with_name("torchrun"))
    return (
        [MUSTER, "run", f"--gpus={ranks}", f"--simulate={MACHINE}"],
        [torchrun, "--standalone", f"--nproc-per-node={ranks}"],
    )


MUSTER_RUN, TORCHRUN = launchers()


@dataclass
class Run:
    began: float
    ended: float
    events: list[dict]

    def times(self, event: str) -> list[float]:
        return [entry["at"] for entry in self.events if entry["event"] == event]

    def start_after(self, moment: float) -> tuple[float, float]:
        """When the next two ranks had both begun, and when the first of them ended a step."""
        ranks = [entry for entry in self.events if "began" in entry and entry["at"] > moment][:2]
        return max(rank["began"] for rank in ranks), min(rank["at"] for rank in ranks)

    @property
    def steps(self) -> list[tuple[float, float]]:
        """When each of one rank's began and ended, on the monotonic clock."""
        return list(itertools.pairwise(next(e["ends"] for e in self.events if "ends" in e)))

    @property
    def weights(self) -> set[str]:
        return {entry["weights"] for entry in self.events if "weights" in entry}


def measure() -> list[Row]:
    return [*start(), *rate(), *steps(), *recovery(), *restarts(), *commands()]


def start(runs: int = 15) -> list[Row]:
    rows = []
    for ranks, target in ((1, 0.65), (2, 0.8)):
        with workplace() as folder:
            pairs = _alternate(folder, runs, lambda launcher: run(folder, launcher, 3), ranks)
        first = [[max(r.times("collective")) - r.began for r in side] for side in pairs]
        name = f"Command to first collective, with {ranks} rank{'s' * (ranks > 1)}"
        rows.append(Row(name, at_most(target, "times"), ratio(*first)))
    last = [[r.ended - max(r.times("last step")) for r in side] for side in pairs]
    return [*rows, Row("Last step to exit", at_most(0.3, "s more"), difference(*last))]


def rate(rounds: int = 8) -> list[Row]:
    return [*young_rate(rounds), *lasting_rate(rounds)]


def young_rate(rounds: int = 8) -> list[Row]:
    figure = _rate_of(MUSTER_RUN, rounds, range(DENSE_STEPS, 1200))
    return [Row("Steps each second, past the first 128", at_least(0.998, "times"), figure)]


def lasting_rate(rounds: int = 8) -> list[Row]:
    figure = _rate_of(MUSTER_RUN, rounds, range(FADED_STEPS, 3600))
    return [Row("Steps each second, past the first 2,048", at_least(0.998, "times"), figure)]


def controls(rounds: int = 8) -> list[Row]:
    """For `rate`: how much of it is the audit's, and what the method gives for no difference."""
    return [
        Row(f"Steps each second, {name}", None, _rate_of(command, rounds, range(DENSE_STEPS, 1200)))
        for name, command in (
            ("with --no-audit", [*MUSTER_RUN, "--no-audit"]),
            ("of torchrun beside itself", TORCHRUN),
        )
    ]


def _rate_of(launcher: Sequence[str], rounds: int, counted: range) -> Figure:
    """A machine's speed drifts by more than the difference, so two live jobs take short turns."""
    ratios = []
    with workplace() as folder:
        for number in range(rounds):
            order = slice(None, None, 1 if number % 2 else -1)
            ours, theirs = _take_turns(folder, (launcher, TORCHRUN)[order], counted)[order]
            ratios.append(theirs / ours)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    note = f"standard error {error:.4f}, over {rounds} pairs of jobs"
    return single(statistics.mean(ratios), "times", 4, note)


def _take_turns(folder: Path, pair: Sequence[Sequence[str]], counted: range) -> list[float]:
    """Each job's mean step. All of one's processes are stopped while the other has its turn."""
    jobs = []
    for number, launcher in enumerate(pair):
        (own := folder / str(number)).mkdir(exist_ok=True)
        process, began = _launch(own, launcher, [counted.stop])
        _wait_for_steps(own, process)
        family = [process, *process.children(recursive=True)]
        _signal(family, signal.SIGSTOP)
        jobs.append((own, began, family, []))
    everyone = [process for _, _, family, _ in jobs for process in family]
    _signal(everyone[::-1], signal.SIGCONT)
    time.sleep(counted.start * STEP_S)  # steps that do not count need no turns
    _signal(everyone, signal.SIGSTOP)
    while not any("last step" in (own / "events").read_text() for own, *_ in jobs):
        for _, _, family, turns in jobs:
            _signal(family[::-1], signal.SIGCONT)
            began = time.perf_counter()
            time.sleep(TURN_S)
            turns.append((began, time.perf_counter()))
            _signal(family, signal.SIGSTOP)
    means = []
    for own, began, family, turns in jobs:
        _signal(family[::-1], signal.SIGCONT)
        steps = _finish(own, family[0], began).steps[counted.start :]
        whole = [b - a for a, b in steps for on, off in turns[:-1] if on < a and b < off]
        means.append(statistics.mean(whole))
    return means


def _signal(family: Sequence[psutil.Process], number: int) -> None:
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def steps(runs: int = 3, count: int = 1000) -> list[Row]:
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
        per_s = (count - 1) / (max(result.times("last step")) - max(result.times("first step")))
        lengths = [1000 * (after - before) for before, after in result.steps]
        early, late = map(statistics.median, (lengths[:DENSE_STEPS], lengths[DENSE_STEPS:]))
        return 1000 * taken[0] / per_s, taken[1], early, late

    with workplace() as folder:
        ours, theirs = (list(zip(*side, strict=True)) for side in _alternate(folder, runs, steady))
    return [
        Row("The median of the first 128 steps", None, difference(ours[2], theirs[2], "ms")),
        Row("The median of the later ones", None, difference(ours[3], theirs[3], "ms")),
        Row("CPU time of every process, for each step", None, difference(ours[0], theirs[0], "ms")),
        Row("Muster's own processes", at_most(150, "MB"), spread(ours[1], "MB", 0)),
    ]


def recovery(runs: int = 3) -> list[Row]:
    """Once the ranks have begun, the time is the script's, as a start under torchrun shows."""
    hangs = [f"{step}:hang" for step in (30, 60, 110)]
    whole, ours, script, plain = [], [], [], []
    with workplace() as folder:
        for _ in range(runs):
            result = run(folder, [*MUSTER_RUN, "--max-restarts=3"], 120, *hangs)
            for fault in result.times("fault"):
                began, stepped = result.start_after(fault)
                whole.append(stepped - fault)
                ours.append(began - fault)
                script.append(stepped - began)
            began, stepped = run(folder, TORCHRUN, 1).start_after(0)
            plain.append(stepped - began)
    return [
        Row("A proven hang to the restarted job's first step", at_most(3.5), spread(whole)),
        Row("Of that, until both ranks are at their first line", None, spread(ours)),
        Row("From there to the first step", None, spread(script)),
        Row("The same, in a start under torchrun", None, spread(plain)),
    ]


def restarts(runs: int = 1) -> list[Row]:
    with workplace() as folder:
        undisturbed = run(folder, TORCHRUN, 600).weights
        ours, theirs = _alternate(
            folder,
            runs,
            lambda launcher: run(folder, [*launcher, "--max-restarts=5"], 600, *FAULTS),
        )
    changed = sum(result.weights != undisturbed for result in ours)
    took = ([result.ended - result.began for result in side] for side in (ours, theirs))
    return [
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
    process, began = _launch(folder, launcher, arguments)
    if meanwhile:
        meanwhile(process)
    return _finish(folder, process, began)


def _launch(
    folder: Path, launcher: Sequence[str], arguments: Sequence
) -> tuple[psutil.Popen, float]:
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
    return process, began


def _finish(folder: Path, process: psutil.Popen, began: float) -> Run:
    code, ended = process.wait(), time.time()
    if code:
        raise RuntimeError(f"the job exited with {code}:\n{(folder / 'output').read_text()}")
    return Run(began, ended, list(map(json.loads, (folder / "events").read_text().splitlines())))


def ratio(ours: Sequence[float], theirs: Sequence[float], unit: str = "s") -> Figure:
    times = statistics.median(ours) / statistics.median(theirs)
    return single(times, "times", 3, _beside(ours, theirs, unit))


def difference(ours: Sequence[float], theirs: Sequence[float], unit: str = "s") -> Figure:
    more = statistics.median(ours) - statistics.median(theirs)
    return single(more, f"{unit} more", 2, _beside(ours, theirs, unit))


def _beside(ours: Sequence[float], theirs: Sequence[float], unit: str) -> str:
    return f"Muster {spread(ours, unit).words}; torchrun {spread(theirs, unit).words}"


def _alternate(folder: Path, runs: int, once: Callable, ranks: int = 2) -> tuple[list, list]:
    """Each goes first in turn, after a run that warms every cache."""
    sides = [(launcher, []) for launcher in launchers(ranks)]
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
    run_part(start, young_rate, lasting_rate, controls, steps, recovery, restarts, commands)
