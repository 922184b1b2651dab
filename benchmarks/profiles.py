"""`muster profile`: how soon it answers, how right it is, and what it leaves behind."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from common import MUSTER, Row, at_least, at_most, run_part, single, spread, start, workplace

SCRIPT = Path(__file__).parent / "jobs" / "slow_lines.py"
KINDS = (
    "forked", "epochs", "spawned", "iterable", "collate", "no-workers", "thread", "sleep", "python",
    "native", "search", "logging", "library", "garbage", "checkpoint",
)  # fmt: skip


class Job:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def become(self, kind: str) -> None:
        (self._folder / "next").write_text(kind)
        (self._folder / "next").rename(self._folder / "kind")

    def wait_for(self, kind: str) -> None:
        while sum(name == kind for name, _, _ in self.steps()) < 10:
            time.sleep(0.1)

    def steps(self, rank: int = 0) -> list[tuple[str, float, float]]:
        path = self._folder / f"truth.{rank}"
        rows = map(str.split, path.read_text().split("\n")[:-1] if path.exists() else ())
        return [(kind, float(at), float(cost)) for kind, at, cost in rows]

    def profile(self) -> dict:
        env = os.environ | {"MUSTER_HOME": str(self._folder / "home")}
        return json.loads(subprocess.check_output([MUSTER, "profile", "--json"], env=env))

    def step_s(self, seconds: float) -> float:
        """The median of the next steps."""
        began = time.time()
        time.sleep(seconds)
        ends = [at for _, at, _ in self.steps() if at > began]
        return statistics.median(b - a for a, b in itertools.pairwise(ends))


@contextlib.contextmanager
def running(kind: str, ranks: int) -> Iterator[Job]:
    with workplace() as folder:
        job = Job(folder)
        job.become(kind)
        run = start(folder, "run", "--gpus", 0, "--nproc-per-node", ranks, SCRIPT)
        try:
            job.wait_for(kind)
            yield job
        finally:
            run.terminate()
            run.wait()


def _error(job: Job, kind: str, rank: int) -> float | None:
    """In points. None unless the planted line is first."""
    job.become(kind)
    job.wait_for(kind)
    found = job.profile()
    first = found["lines"][0]
    began, ended = found["taken_at"], found["taken_at"] + found["seconds"]
    steps = [(at, cost) for _, at, cost in job.steps(rank) if began <= at][: found["steps"] + 1]
    truth = sum(cost for _, cost in steps[1:]) / ((steps[-1][0] - steps[0][0]) or ended - began)
    marks = SCRIPT.read_text().splitlines()[first["line"] - 1].partition("# ")[2].split()
    print(f"{kind}: {first['share']:.0%} at {first['source']}; truth {truth:.0%}", flush=True)
    return 100 * abs(first["share"] - truth) if kind in marks and first["rank"] == rank else None


def accuracy() -> list[Row]:
    with running(KINDS[0], 1) as job:
        errors = [_error(job, kind, 0) for kind in KINDS]
    with running("straggler", 2) as job:
        errors.append(_error(job, "straggler", 1))
    first = [error for error in errors if error is not None]
    right = single(100 * sum(e <= 10 for e in first) / len(errors), "%", 0, f"n={len(errors)}")
    return [
        Row("Profile: planted lines that come first, within 10 points", at_least(90, "%"), right),
        Row("Profile: error of such a line's share", None, spread(first, "points", 1)),
    ]


def answer(rounds: int = 5) -> list[Row]:
    took = []
    with running("idle", 2) as job:
        step_ms = 1000 * job.step_s(1)
        for _ in range(rounds):
            began = time.perf_counter()
            job.profile()
            took.append(time.perf_counter() - began)
    return [Row(f"Profile: answer, 2 ranks with {step_ms:.0f} ms steps", at_most(5), spread(took))]


def cost(jobs: int = 5) -> list[Row]:
    """A job for each figure, since only the first profile could leave something behind."""
    during, after = [], []
    for _ in range(jobs):
        with running("idle", 1) as job:
            before = job.step_s(4)
            found = job.profile()
            ends = [at for _, at, _ in job.steps() if at > found["taken_at"]][: found["steps"]]
            sampled = statistics.median(b - a for a, b in itertools.pairwise(ends))
            during.append(100 * (sampled / before - 1))
            after.append(100 * (job.step_s(4) / before - 1))
    return [
        Row("Profile: slowing of a short step while it is sampled", None, spread(during, "%", 1)),
        Row("Profile: slowing of that step afterwards", at_most(1, "%"), spread(after, "%", 1)),
    ]


def measure() -> list[Row]:
    return [*answer(), *cost(), *accuracy()]


if __name__ == "__main__":
    run_part(answer, cost, accuracy)
