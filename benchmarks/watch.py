"""How soon hangs end, and what watching costs. Two CPU ranks on Gloo."""

import json
import subprocess
import sys
import time
from pathlib import Path

from common import Row, at_least, at_most, run_part, single, spread, start, workplace, write

RUN = "run", "--gpus", 0, "--nproc-per-node", 2
HANG_TIMEOUT_S = 5

PRELUDE = """
import os, signal, sys, threading, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
dist.barrier()

def fault():
    # At any moment between two ticks.
    time.sleep(0.25 * (os.getppid() * 0.618 % 1))
    dist.barrier()
    if rank == 1:
        open("fault", "w").write(str(time.time()))

def flood():
    began, sent = time.time(), 0
    while True:
        sent += os.write(1, b"\\xff\\xfe" * 32767 + b"\\r\\n")
        time.sleep(max(0, sent / 50e6 - (time.time() - began)))
        if sent % (1 << 22) == 0:
            open("rate", "a").write(f"{sent / (time.time() - began) / 1e6}\\n")
"""
MISMATCH = "fault()\ndist.barrier() if rank else dist.all_reduce(torch.ones(1))"
PROVEN = {
    "A mismatch": MISMATCH,
    "The same, with ranks that ignore SIGTERM": f"signal.signal(15, signal.SIG_IGN)\n{MISMATCH}",
    "The same, while a rank prints 50 MB/s of invalid UTF-8": (
        f"rank or threading.Thread(target=flood, daemon=True).start()\ntime.sleep(2)\n{MISMATCH}"
    ),
}
CYCLE = """
groups = [dist.new_group(), dist.new_group()]
fault()
dist.all_reduce(torch.ones(1), group=groups[rank])
"""
PROVEN["A cycle"] = CYCLE
IDLE = "fault()\nthreading.Event().wait() if rank else dist.barrier()"

# Steps of 20 ms for a while, then a pause in which one rank waits, three times over.
COST = """
import json, psutil
def sentinel_cpu_s():
    beat = open(f"{os.environ['MUSTER_RANKS']}/{os.getpid()}.beat", "rb").read()
    thread = int(beat.split(b'"sentinel_thread":')[1].split(b",")[0].split(b"}")[0])
    return int(open(f"/proc/self/task/{thread}/schedstat").read().split()[0]) / 1e9

def share(work):
    began, cpu = time.time(), sentinel_cpu_s() if watched else 0
    work()
    dist.barrier()
    return 100 * (sentinel_cpu_s() - cpu) / (time.time() - began) if watched else 0

def train():
    for step in range(500):
        dist.all_reduce(torch.ones(8))
        time.sleep(0.02)

time.sleep(1)
readings = [
    (share(train), share(lambda: time.sleep(5 * rank)), psutil.Process().memory_info().rss / 1e6)
    for _ in range(3)
]
if rank == 0:
    json.dump(readings, open(sys.argv[1], "w"))
"""


def hang(source: str, *options: object) -> tuple[float, float, float]:
    """Seconds from the fault to the verdict and to the command's exit, and the flood's MB/s."""
    with workplace() as folder:
        script = write(folder / "train.py", PRELUDE + source)
        job = start(folder, *RUN, *options, script, stderr=subprocess.PIPE)
        named = [time.time() for line in job.stderr if line.startswith(b"error[")]
        if job.wait() != 4:
            raise RuntimeError(f"the job exited with {job.returncode}, not as hung")
        ended, fault = time.time(), float((folder / "fault").read_text())
        rates = (folder / "rate").read_text().split() if (folder / "rate").exists() else [0]
        return named[0] - fault, ended - fault, float(rates[-1])


def cost() -> list[Row]:
    with workplace() as folder:
        source = PRELUDE + "watched = 'MUSTER_RANKS' in os.environ\n" + COST
        script = write(folder / "train.py", source)
        start(folder, *RUN, script, "watched.json").wait()
        torchrun = [
            Path(sys.executable).with_name("torchrun"),
            "--standalone",
            "--nproc-per-node=2",
        ]
        subprocess.run(
            [*torchrun, script, "plain.json"], cwd=folder, check=True, capture_output=True
        )
        watched, plain = (
            json.loads((folder / f"{n}.json").read_text()) for n in ("watched", "plain")
        )
    training, waiting, _ = zip(*watched, strict=True)
    extra = [ours[2] - theirs[2] for ours, theirs in zip(watched, plain, strict=True)]
    memory = single(max(extra), "MB", 1, ", ".join(f"{megabytes:.1f}" for megabytes in extra))
    return [
        Row("The sentinel's share of a core", at_most(0.1, "%"), spread(training, "%", 3)),
        Row("The same, while its rank waits", None, spread(waiting, "%", 3)),
        Row(
            "A rank's memory beyond torchrun's, the most after 15, 30 and 45 s",
            at_most(10, "MB"),
            memory,
        ),
    ]


def measure() -> list[Row]:
    return [*verdicts(), *cost()]


def verdicts(runs: int = 7) -> list[Row]:
    rows = []
    for name, source in PROVEN.items():
        named, gone, rates = zip(*(hang(source) for _ in range(runs)), strict=True)
        rows += [
            Row(f"{name}: named", at_most(1), spread(named)),
            Row(f"{name}: gone", at_most(5), spread(gone)),
        ]
        if rates[0]:
            # The flood paces itself to just under 50.
            rate = spread(rates, "MB/s", 1)
            rows.append(Row("The rate at which that rank printed", at_least(49, "MB/s"), rate))
    late = [hang(IDLE, "--hang-timeout", HANG_TIMEOUT_S)[1] - HANG_TIMEOUT_S for _ in range(3)]
    return [*rows, Row("An idle hang: gone, after its timeout", at_most(3), spread(late))]


if __name__ == "__main__":
    run_part(verdicts, cost)
