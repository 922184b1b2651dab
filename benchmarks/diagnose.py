"""The time and memory that `muster diagnose` needs for a 1 GB log."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Row, at_most, print_table, single

SIZE = 10**9
CAUSE = "node1:310:377 [2] misc/ibvwrap.cc:276 NCCL WARN Call to ibv_reg_mr failed\n"


def _chatter(rng: random.Random) -> bytes:
    """About a megabyte of what long logs are made of, near misses of the patterns included."""
    lines = []
    for step in range(2000):
        rank, loss, name = rng.randrange(8), rng.random(), f"{rng.getrandbits(96):x}"
        lines += [
            f"2025-04-12 10:{step % 60:02}:07,113 [rank{rank}]: step {step} loss {loss:.5f}\n",
            f"node1:31{rank}:377 [{rank}] NCCL INFO AllReduce: opCount {step:x} sendbuff 0x{name} "
            "count 6553600 datatype 7 op 0 root 0 [nranks=8]\n",
            f"\r\x1b[32m{step // 20}%|####      | {step}/2000 [01:12<02:40, {loss:.2f}it/s]\x1b[0m",
            f"[rank{rank}]: fetching {name} failed: Connection reset by peer, retrying\n"
            if step % 100 == 0
            else f"[rank{rank}]: sample {name} has {rng.randrange(4096)} tokens\n",
        ]
    return "".join(lines).encode()


def _write_log(path: Path) -> None:
    """The only cause lies in the middle, where reading just the ends would miss it."""
    rng = random.Random(0)
    blocks = [_chatter(rng) for _ in range(8)]
    with path.open("wb") as log:
        for until, line in ((SIZE // 2, CAUSE), (SIZE, "")):
            while log.tell() < until:
                log.write(rng.choice(blocks))
            log.write(line.encode())


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "job.log")
        _write_log(log)
        started = time.monotonic()
        command = [sys.executable, "-m", "muster", "diagnose", "--json", str(log)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            output = process.stdout.read()
            # Unlike RUSAGE_CHILDREN, this leaves out the children of other benchmarks.
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.monotonic() - started
    codes = [found["code"] for found in json.loads(output)["findings"]]
    if codes != ["ib-memlock"]:
        raise RuntimeError(f"the log's one cause is ib-memlock, but diagnose found {codes}")
    megabytes = usage.ru_maxrss * 1024 / 1e6
    processor_s = usage.ru_utime + usage.ru_stime
    return [
        Row("diagnose, 1 GB log: time", at_most(60), single(seconds, "s", 1)),
        Row("diagnose, 1 GB log: CPU time", at_most(60), single(processor_s, "s", 1)),
        Row("diagnose, 1 GB log: peak memory", at_most(150, "MB"), single(megabytes, "MB", 0)),
    ]


if __name__ == "__main__":
    sys.exit(print_table(measure()))
