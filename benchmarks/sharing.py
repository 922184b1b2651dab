"""A seeded week of a lab with and without sharing and preemption, and an urgent job's start.

`python benchmarks/sharing.py week 1` and `... urgent 5` run one part.
"""

import random
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from common import Figure, Row, at_most, run_part, spread, workplace
from muster_proto import specs
from muster_proto.util import text

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from harness import Muster, wait_for
from lab import Lab
from model_lab import ModelLab
from sharing_rules import GPU_BYTES

HOUR, DAY = 3600, 86400
NODES, USERS = (4, 4, 4, 4), 8
# What a preempted job repeats, or spends on loading its checkpoint.
RESUME_S = 120
# How many in the week, their GPUs, and their shortest and longest hours.
KINDS = {
    "small": (200, (1,), 0.5, 8),
    "training": (60, (1, 1, 2, 2, 4), 2, 30),
    "urgent": (30, (1, 2, 4), 0.2, 1.5),
}

VICTIM = """
import signal, sys, time
def leave(*_):
    open("left", "w").write(str(time.time()))
    sys.exit()
signal.signal(signal.SIGTERM, leave)
open("ready", "w").close()
time.sleep(600)
"""
URGENT = "import time; open('began', 'w').write(str(time.time()))"


class Arrival(NamedTuple):
    at: int
    kind: str
    owner: str
    gpus: int
    seconds: int
    # A small job's memory.
    share_bytes: int


def measure() -> list[Row]:
    return [*week(), *urgent()]


def trace(seed: int) -> list[Arrival]:
    """Jobs come on the five working days, from 9 to 19 o'clock."""
    pick = random.Random(seed)
    return sorted(
        Arrival(
            pick.randrange(5) * DAY + pick.randrange(9 * HOUR, 19 * HOUR),
            kind,
            f"user{pick.randrange(USERS)}",
            pick.choice(gpus),
            int(pick.uniform(shortest, longest) * HOUR),
            pick.choice((3, 5, 7, 10)) << 30 if kind == "small" else 0,
        )
        for kind, (count, gpus, shortest, longest) in KINDS.items()
        for _ in range(count)
    )


def week(seed: int = 1) -> list[Row]:
    names = {"neither": (0, 0), "sharing": (1, 0), "preemption": (0, 1), "both": (1, 1)}
    return [
        Row(f"A week with {name}", None, _replay(trace(seed), *on)) for name, on in names.items()
    ]


def _replay(arrivals: list[Arrival], sharing: int, preemption: int) -> Figure:
    lab, jobs = ModelLab(*NODES, resume_s=RESUME_S), []
    began = lab.now
    for one in arrivals:
        lab.run(began + one.at - lab.now)
        job = lab.submit(
            *(one.gpus, one.seconds, one.owner),
            priority=int(one.kind == "urgent"),
            preemptible=bool(preemption and one.kind == "training"),
            gpu_share_bytes=one.share_bytes * sharing,
        )
        jobs.append((one, job))
    while lab.cluster.jobs:
        lab.run(DAY)
    # A small job needs its part of a GPU, whether or not it is given the whole.
    needed, first, last = 0.0, began + 9 * HOUR, began + 4 * DAY + 19 * HOUR
    for one, job in jobs:
        part = (one.share_bytes + specs.CONTEXT_BYTES) / GPU_BYTES if one.share_bytes else one.gpus
        for attempt in job.attempts:
            start = attempt.launched_at + RESUME_S * (attempt.number > 1)
            needed += part * max(min(attempt.ended_at, last) - start, 0)
    words = [f"utilisation {needed / (sum(NODES) * (last - first)):.0%}"]
    for kind in KINDS:
        infos = [job.info for one, job in jobs if one.kind == kind]
        waits = [info.ended_at - info.submitted_at - info.ran_s for info in infos]
        mean, high = statistics.mean(waits), statistics.quantiles(waits, n=10)[-1]
        words.append(f"{kind} waits {text.duration(mean)} (p90 {text.duration(high)})")
    stops = sum(len(job.attempts) - 1 for _, job in jobs)
    return Figure(None, "", "; ".join([*words, text.counted(stops, "preemption")]))


def urgent(runs: int = 5) -> list[Row]:
    """With real daemons and a simulated GPU whose rehearsal is cached."""
    rows = []
    with workplace() as folder:
        muster = Muster(folder)
        lab = Lab(muster)
        try:
            lab.start_coordinator()
            lab.start_worker(
                "a", muster.write("a.yaml", "model: A\nmemory_gib: 24\nlinks: [[X]]\n")
            )
            muster.write("victim.py", VICTIM)
            muster.write("urgent.py", URGENT)
            for name, how in (("a command", ("--exec", "python")), ("a script under torchrun", ())):
                gaps = [_gap_s(lab, folder, how) for _ in range(runs)]
                rows.append(
                    Row(
                        f"From a victim's exit to the first line of {name}",
                        at_most(2),
                        spread(gaps),
                    )
                )
        finally:
            lab.close()
    return rows


def _gap_s(lab: Lab, folder: Path, how: tuple[str, ...]) -> float:
    (folder / "ready").unlink(missing_ok=True)
    victim = lab.submit("--gpus", 1, "--preemptible", "--exec", "python", "victim.py")
    wait_for((folder / "ready").exists)
    lab.client.wait(lab.submit("--gpus", 1, "--priority", 1, *how, "urgent.py"))
    gap_s = float((folder / "began").read_text()) - float((folder / "left").read_text())
    lab.client.cancel(victim)
    lab.client.wait(victim)
    return gap_s


if __name__ == "__main__":
    run_part(week, urgent)
