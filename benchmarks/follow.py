"""Whether `muster submit --follow` keeps up with a job that prints 10 MB/s, on loopback."""

import getpass
import os
import subprocess
import sys
import time

from cluster import coordinator, daemon, until
from common import MUSTER, Row, at_least, single, workplace, write
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity

LINE_BYTES = 100
# Each line is a write of its own, and says when it was printed.
JOB = f"""
import sys, time
lines_per_s, seconds = map(int, sys.argv[1:])
began = time.time()
for number in range(lines_per_s * seconds):
    if number % 1000 == 0:
        time.sleep(max(began + number / lines_per_s - time.time(), 0))
    sys.stdout.write(f"{{time.time():<{LINE_BYTES - 1}.3f}}\\n")
"""


def measure(megabytes_per_s: int = 10, seconds: int = 20) -> list[Row]:
    lines_per_s = megabytes_per_s * 1_000_000 // LINE_BYTES
    with workplace() as folder, coordinator(folder) as (_, database):
        join = issuing.token_for(database, Identity("join", "benchmark"), 600).encode()
        user = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
        worker = "worker", "--state-dir", "w", "--name", "w", "--allow-root", "--join", join
        job = sys.executable, "-u", write(folder / "job.py", JOB), str(lines_per_s), str(seconds)
        with daemon(folder, *worker):
            until(database.nodes)
            with subprocess.Popen(
                [MUSTER, "submit", "--follow", "--gpus", "0", "--no-preflight", "--exec", *job],
                cwd=folder,
                env=os.environ | {"MUSTER_HOME": str(folder / "home"), "MUSTER_TOKEN": user},
                stdout=subprocess.PIPE,
            ) as follower:
                lines, first, last, lag = 0, 0.0, 0.0, 0.0
                while block := follower.stdout.readlines(1 << 16):
                    whole = [line for line in block if len(line) == LINE_BYTES]
                    if whole:
                        first, last = first or float(whole[0]), float(whole[-1])
                        lines, lag = lines + len(whole), max(lag, time.time() - last)
    rate = lines_per_s * seconds * LINE_BYTES / 1e6 / (last - first)
    note = f"at most {lag:.1f} s late, printed at {rate:.1f} MB/s"
    shown = single(100 * lines / (lines_per_s * seconds), "%", 1, note)
    what = f"Lines shown by `submit --follow` of {megabytes_per_s} MB/s for {seconds} s"
    return [Row(what, at_least(100, "%"), shown)]
