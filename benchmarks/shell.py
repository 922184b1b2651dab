"""What `muster shell` adds to a keystroke's echo, over TLS on loopback."""

import contextlib
import getpass
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from cluster import coordinator, daemon, until
from common import MUSTER, Row, at_most, single, spread, workplace
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity

# The program echoes each key itself, as a shell's line editor does.
ECHO = "sh", "-c", "stty raw -echo; echo ready; exec cat"
FLOOD = "sh", "-c", "trap 'echo stopped; exit' INT; echo ready; yes"
# A fast typist's. Between two keys every process falls asleep.
PAUSE_S = 0.05


def measure(keys: int = 500) -> list[Row]:
    with workplace() as folder, coordinator(folder) as (_, database):
        join = issuing.token_for(database, Identity("join", "benchmark"), 600).encode()
        user = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
        worker = "worker", "--state-dir", "w", "--name", "w", "--allow-root", "--join", join
        shell = "env", f"MUSTER_TOKEN={user}", MUSTER, "shell", "--gpus", "0", "--"
        with daemon(folder, *worker):
            until(database.nodes)
            with _terminal(folder, *ECHO) as near, _terminal(folder, *shell, *ECHO) as far:
                direct, through = zip(
                    *((_echo_ms(near), _echo_ms(far)) for _ in range(keys)), strict=True
                )
            stops = [_interrupt_ms(folder, *shell, *FLOOD) for _ in range(5)]
    added = statistics.median(through) - statistics.median(direct)
    worst = statistics.quantiles(through, n=100)[-1] - statistics.median(direct)
    echo = single(added, "ms", 1, f"{worst:.1f} at p99, n={keys}")
    return [
        Row("Added to a keystroke's echo", at_most(20, "ms"), echo),
        Row("Ctrl-C to the end of a flood of output", None, spread(stops, "ms", 0)),
    ]


@contextlib.contextmanager
def _terminal(folder: Path, *command: str) -> Iterator[int]:
    master, slave = os.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *command],
        cwd=folder,
        env=os.environ | {"MUSTER_HOME": str(folder / "home")},
        **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
    ):
        os.close(slave)
        try:
            _read_past(master, b"ready")
            yield master
        finally:
            os.close(master)


def _read_past(terminal: int, word: bytes) -> None:
    seen = b""
    while word not in seen:
        seen = seen[-len(word) :] + os.read(terminal, 1 << 16)


def _echo_ms(terminal: int) -> float:
    time.sleep(PAUSE_S)
    began = time.perf_counter()
    os.write(terminal, b"x")
    _read_past(terminal, b"x")
    return (time.perf_counter() - began) * 1000


def _interrupt_ms(folder: Path, *command: str) -> float:
    with _terminal(folder, *command) as terminal:
        end = time.monotonic() + 2
        while time.monotonic() < end:
            os.read(terminal, 1 << 16)
        began = time.perf_counter()
        os.write(terminal, b"\x03")
        _read_past(terminal, b"stopped")
        return (time.perf_counter() - began) * 1000
