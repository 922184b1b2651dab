"""`muster profile` on ten slow scripts that a model wrote without seeing the profiler.

Each has one planted line, which `CURED=1` avoids. The truth is the share of the step that this
saves under plain torchrun. `python benchmarks/unseen_lines.py [NAME...]` runs some of them.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from common import MUSTER, Row, at_least, print_table, single, start, workplace

SCRIPTS = Path(__file__).parent / "jobs" / "unseen"
RANKS = {
    "tabular": 1, "ecg": 1, "ctr": 2, "vae": 2, "resmlp": 2,
    "text": 2, "dqn": 2, "simclr": 2, "rnn": 1, "longtail": 2,
}  # fmt: skip
# Whole periods of the scripts that pause now and then.
TIMED_STEPS = 80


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


def profile(folder: Path, name: str) -> dict:
    def ask(*arguments: str) -> dict:
        env = os.environ | {"MUSTER_HOME": str(folder / "home")}
        return json.loads(subprocess.check_output([MUSTER, *arguments, "--json"], env=env))

    script = SCRIPTS / f"train_{name}.py"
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


def measure(names: list[str] | None = None) -> list[Row]:
    rows, right = [], 0
    for name in names or RANKS:
        with workplace() as folder:
            truth = 100 * (1 - step_ms(folder, name, CURED="1") / step_ms(folder, name))
            first = profile(folder, name)["lines"][0]
        source = Path(first["file"]).read_text().splitlines()[first["line"] - 1].strip()
        share = 100 * first["share"]
        right += source.endswith("# planted") and abs(share - truth) <= 10
        note = f"the cure saves {truth:.0f}%; rank {first['rank']}, `{source}`"
        rows.append(Row(f"The first line of {name}", None, single(share, "%", 0, note)))
    total = single(right, "", 0, f"of {len(rows)}")
    return [*rows, Row("Planted lines that come first, within 10 points", at_least(9, ""), total)]


if __name__ == "__main__":
    sys.exit(print_table(measure(sys.argv[1:])))
