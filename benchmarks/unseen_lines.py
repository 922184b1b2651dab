"""`muster profile` on twenty slow scripts that models wrote without seeing the profiler.

Each has one planted line. Its true share is timed around it, during the very steps of a second
profile, since the stopwatch could change which line comes first. Where its cost falls elsewhere,
the truth is what `CURED=1` saves under plain torchrun, which the machine's drift makes rough.
`python benchmarks/unseen_lines.py [NAME...]` runs some of them.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import MUSTER, Row, at_least, print_table, single, start, workplace

SCRIPTS = Path(__file__).parent / "jobs" / "unseen"
RANKS = {
    "tabular": 1, "ecg": 1, "ctr": 2, "vae": 2, "resmlp": 2,
    "text": 2, "dqn": 2, "simclr": 2, "rnn": 1, "longtail": 2,
    "segment": 1, "keyword": 1, "citation": 1, "diffusion": 2, "spans": 1,
    "jets": 2, "gesture": 2, "weather": 2, "pinn": 1, "triples": 2,
}  # fmt: skip
# In a loader worker, or in the backward pass.
COSTS_ELSEWHERE = ("ecg", "ctr", "rnn", "keyword", "spans")
TIMED_STEPS, PAIRS = 50, 3


def step_ms(folder: Path, name: str, **env: str) -> float:
    torchrun = [
        Path(MUSTER).with_name("torchrun"),
        "--standalone",
        f"--nproc-per-node={RANKS[name]}",
    ]
    output = subprocess.check_output(
        [*torchrun, SCRIPTS / f"train_{name}.py"],
        cwd=folder,
        env=os.environ | env | {"TIMED": str(TIMED_STEPS)},
        stderr=subprocess.DEVNULL,
    )
    return float(output.partition(b"step_ms")[2].split()[0])


def cured_share(folder: Path, name: str) -> float:
    pairs = ((step_ms(folder, name, CURED="1"), step_ms(folder, name)) for _ in range(PAIRS))
    return statistics.median(1 - cured / slow for cured, slow in pairs)


def profile(folder: Path, name: str, *, stopwatch: bool) -> dict:
    def ask(*arguments: str) -> dict:
        env = os.environ | {"MUSTER_HOME": str(folder / "home")}
        return json.loads(subprocess.check_output([MUSTER, *arguments, "--json"], env=env))

    for source in SCRIPTS.glob("*.py"):
        text = source.read_text()
        if stopwatch:
            timed = r'\1with __import__("stopwatch").timed(): \2'
            text = re.sub(r"(?m)^( +)(\S.*# planted)$", timed, text)
        (folder / source.name).write_text(text)
    script = folder / f"train_{name}.py"
    run = start(folder, "run", "--gpus", 0, "--nproc-per-node", RANKS[name], script)
    try:
        while not any((job["step"] or 0) > 20 for job in ask("top", "--once")["jobs"]):
            if run.poll() is not None:
                raise RuntimeError(f"{script} exited with {run.returncode}")
            time.sleep(1)
        return ask("profile", "last")
    finally:
        run.terminate()
        run.wait()


def timed_share(folder: Path, found: dict, rank: int) -> float:
    began, ended = found["taken_at"], found["taken_at"] + found["seconds"]
    spans = (map(float, row.split()) for row in (folder / f"timed.{rank}").read_text().splitlines())
    return sum(max(min(b, ended) - max(a, began), 0) for a, b in spans) / found["seconds"]


def measure(names: list[str] | None = None) -> list[Row]:
    rows, right = [], 0
    for name in names or RANKS:
        with workplace() as folder:
            first = profile(folder, name, stopwatch=False)["lines"][0]
        share, source = 100 * first["share"], first["source"]
        with workplace() as folder:
            if name in COSTS_ELSEWHERE:
                truth = 100 * cured_share(folder, name)
            else:
                found = profile(folder, name, stopwatch=True)
                planted = next(line for line in found["lines"] if "stopwatch" in line["source"])
                share = 100 * planted["share"]
                truth = 100 * timed_share(folder, found, planted["rank"])
        right += source.endswith("# planted") and abs(share - truth) <= 10
        note = f"the truth is {truth:.0f}%; rank {first['rank']}, `{source}`"
        rows.append(Row(f"The first line of {name}", None, single(share, "%", 0, note)))
    total = single(100 * right / len(rows), "%", 0, f"{right} of {len(rows)}")
    return [*rows, Row("Planted lines that come first, within 10 points", at_least(90, "%"), total)]


if __name__ == "__main__":
    sys.exit(print_table(measure(sys.argv[1:])))
