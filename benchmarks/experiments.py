"""How long jobs, snapshots and sweeps take to submit, to a real coordinator on loopback.

`python benchmarks/experiments.py loop 300` and `... large` run one part.
"""

import getpass
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from cluster import coordinator
from common import Figure, Row, at_most, cpu_s, run_part, spread, workplace, write
from muster import Client, Rejected
from muster.spec.submission import submission_of
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity

FILES, FILE_BYTES, ROUNDS = 5000, 10_000, 3


def measure() -> list[Row]:
    return [*loop(), *large()]


def loop(calls: int = 300) -> list[Row]:
    """Plain jobs from a clean repository, for which git has the most to find out."""
    with workplace() as folder, coordinator(folder) as (_, database):
        project, times_ms = _project(folder / "project", 20), []
        token = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
        with Client(token) as client:
            for seed in range(calls + 1):
                began = time.perf_counter()
                client.submit("train.py", "--seed", seed, workdir=project, gpus=1)
                times_ms.append(1000 * (time.perf_counter() - began))
    return [Row("`Client.submit` in a loop", at_most(10, "ms"), spread(times_ms[1:], "ms", 1))]


def large() -> list[Row]:
    times: list[list[tuple[float, float]]] = []
    with workplace() as code:
        whole, small = _project(code / "large", FILES - 1), _project(code / "small", 20)
        for _ in range(ROUNDS):
            with workplace() as folder, coordinator(folder) as (_, database):
                token = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
                with Client(token) as client:
                    times.append(_round(client, whole, small))
    snapshot = f"Submitting a snapshot of {FILES:,} files and {FILES * FILE_BYTES // 10**6} MB"
    measures = [
        (snapshot, at_most(2)),
        ("The same, unchanged", at_most(0.5)),
        ("Submitting a sweep of 1,000 jobs", at_most(1)),
        # Sooner than it could have been expanded.
        ("Refusing a sweep of 10,000 more", at_most(0.5)),
    ]
    columns = zip(measures, zip(*times, strict=True), strict=True)
    return [
        Row(name, target, _figure(*zip(*pairs, strict=True))) for (name, target), pairs in columns
    ]


def _figure(wall_s: Sequence[float], processor_s: Sequence[float]) -> Figure:
    wall = spread(wall_s)
    return Figure(wall.value, wall.unit, f"{wall.words}; CPU {spread(processor_s).words}")


def _round(client: Client, large: Path, small: Path) -> list[tuple[float, float]]:
    client.submit("train.py", workdir=small, snapshot=True)  # connects, and imports what it needs
    sweep = {"a": range(10), "b": range(100)}
    too_many = submission_of(
        ["train.py", "{a}"], {"workdir": str(small), "sweep": {"a": range(10_000)}}
    )

    def refused() -> None:
        try:
            client.send(too_many)
        except Rejected:
            return
        raise RuntimeError("a sweep past the limit was accepted")

    return [
        _timed(lambda: client.submit("train.py", workdir=large, snapshot=True)),
        _timed(lambda: client.submit("train.py", workdir=large, snapshot=True)),
        _timed(lambda: client.submit("train.py", "{a}", "{b}", workdir=small, sweep=sweep)),
        _timed(refused),
    ]


def _project(root: Path, files: int) -> Path:
    """A repository whose files all differ, and cannot be compressed."""
    for number in range(files):
        (root / f"package{number // 50}").mkdir(parents=True, exist_ok=True)
        (root / f"package{number // 50}/module{number}.py").write_bytes(os.urandom(FILE_BYTES))
    write(root / "train.py", "print('hello')")
    who = "-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "core.compression=0"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run(["git", "-C", root, *who, *arguments], check=True)
    # git reads a file again for as long as it is as new as the index.
    time.sleep(1.1)
    subprocess.run(["git", "-C", root, "status", "--short"], check=True)
    return root


def _timed(call: Callable[[], object]) -> tuple[float, float]:
    """By the clock, and in CPU time of the client, of what it starts and of the coordinator."""
    used, began = cpu_s(psutil.Process()), time.perf_counter()
    call()
    return time.perf_counter() - began, cpu_s(psutil.Process()) - used


if __name__ == "__main__":
    run_part(loop, large)
