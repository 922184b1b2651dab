"""`muster top` and the dashboard: how soon, at what scale, and at what cost. All on loopback.

`python benchmarks/live.py delay`, `... scale 256 10000 20` and `... long 1000000 1000` run a part.
"""

import asyncio
import contextlib
import getpass
import os
import pty
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import cluster
from common import MUSTER, Row, at_most, cpu_s, run_part, single, spread, start, workplace, write
from muster import Client
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity
from muster_proto import service_pb2 as api
from muster_proto.rpc import tokens
from muster_proto.service_pb2_grpc import JobsStub
from muster_proto.util.timeouts import within

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from dashboard import Visitor

OPEN_PAGES = 20
TIMED_STEPS = 30

# Its steps fall in with no period of Muster's.
STEPPING = f"""
import time, torch
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=0.01)
for step in range({TIMED_STEPS + 8}):
    weight.square().sum().backward()
    optimizer.step()
    print(time.time(), file=open("steps", "a"))
    time.sleep(0.73)
"""
LONG = """
import sys, torch
steps, megabytes = map(int, sys.argv[1:])
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight], lr=1e-6)
for step in range(steps):
    optimizer.zero_grad()
    weight.square().sum().backward()
    optimizer.step()
    if step < 1000 or step % 100 == 0:
        print(f"step {step}: acc={step / steps}")
for _ in range(megabytes):
    sys.stdout.write(f"{'a line of the flood':99}\\n" * 10_000)
"""


def measure() -> list[Row]:
    return [*delay(), *scale(), *long()]


def delay() -> list[Row]:
    rows = []
    for where, launch in (("of one's own run", _own), ("on a cluster", _queued)):
        with workplace() as folder, launch(folder) as (env, begin), _served(folder, env) as site:
            job_id = begin(write(folder / "job.py", STEPPING))
            cluster.until((folder / "steps").exists)
            seen: dict[str, dict[int, float]] = {"`muster top`": {}, "the dashboard": {}}
            pages = site[1].follow(f"/jobs/{job_id}")
            sources = (_frames(folder, env), r"job +(\d+) "), (pages, r"Steps</dt><dd>(\d+)")
            threads = [
                threading.Thread(target=_note_steps, args=(*source, times))
                for source, times in zip(sources, seen.values(), strict=True)
            ]
            for action in (threading.Thread.start, threading.Thread.join):
                list(map(action, threads))
            taken = dict(enumerate(map(float, (folder / "steps").read_text().split()), 1))
        for view, times in seen.items():
            # The first steps come while the view starts.
            delays = [times[step] - taken[step] for step in range(5, TIMED_STEPS + 1)]
            rows.append(Row(f"A step {where} shows in {view}", at_most(2), spread(delays)))
    return rows


def _note_steps(texts: Iterator[str], pattern: str, times: dict[int, float]) -> None:
    with contextlib.closing(texts):
        for text in texts:
            for step in range(1, max(map(int, re.findall(pattern, text)), default=0) + 1):
                times.setdefault(step, time.time())
            if TIMED_STEPS in times:
                return


def _frames(folder: Path, env: dict[str, str]) -> Iterator[str]:
    ours, theirs = pty.openpty()
    env = env | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen([MUSTER, "top"], cwd=folder, env=env, stdin=theirs, stdout=theirs) as top:
        try:
            while True:
                yield os.read(ours, 1 << 16).decode(errors="replace")
        finally:
            top.terminate()


def long(steps: int = 1_000_000, megabytes: int = 1000) -> list[Row]:
    rows = []
    for where, launch in (("One's own run", _own), ("A cluster's job", _queued)):
        with workplace() as folder, launch(folder) as (env, begin), _served(folder, env) as site:
            script, times = write(folder / "job.py", LONG), []
            for size in ((1000, 0), (steps, megabytes)):
                job_id = begin("--metric", "acc", script, *size)
                subprocess.run([MUSTER, "wait", job_id], env=env, capture_output=True, check=True)
                times.append([_opens(site[1], f"/jobs/{job_id}{page}") for page in ("", "/logs")])
            search = _opens(site[1], f"/jobs/{job_id}/logs?q=absent", 3)
        what = f"{where} of {steps:,} steps and {megabytes:,} MB"
        for page, short, large in zip(("overview", "logs"), *times, strict=True):
            figure = single(large, note=f"{short:.2f} for 1,000 steps")
            rows.append(Row(f"{what}: its {page}", at_most(1), figure))
        rows.append(Row(f"{what}: searching what is kept", None, single(search)))
    return rows


def scale(workers: int = 256, queued: int = 10_000, seconds: int = 20) -> list[Row]:
    with workplace() as folder, cluster.coordinator(folder) as (process, database):

        def token(kind: str, name: str, admin: bool = False) -> tokens.Token:
            return issuing.token_for(database, Identity(kind, name, admin))

        nodes = [tokens.find_route(token("node", f"node{n}")) for n in range(workers)]
        # Administrators, who are shown the most.
        people = [token("user", f"user{n}", True) for n in range(OPEN_PAGES)]
        with _served(folder, {}, "--coordinator", people[0].addresses[0]) as (server, _, url):
            visitors = [Visitor(url) for _ in people]
            for visitor, person in zip(visitors, people, strict=True):
                visitor.ask("/sign-in", {"token": person.encode()})

            def look() -> list[Row]:
                return _at_scale(
                    process, server, visitors, f"{workers} nodes and {queued:,} queued", seconds
                )

            users = [tokens.find_route(person) for person in people[: cluster.USERS]]
            return asyncio.run(_filled(nodes, users, queued, look))


async def _filled(
    nodes: list[tokens.Route], users: list[tokens.Route], queued: int, look: Callable[[], list[Row]]
) -> list[Row]:
    workers = [cluster.SyntheticWorker(route) for route in nodes]
    tasks = [asyncio.create_task(worker.serve()) for worker in workers]
    stubs = [JobsStub(cluster.channel_of(user)) for user in users]

    async def submit(numbers: range, sizes: tuple[int, ...]) -> None:
        for first in numbers[::20]:
            batch = range(first, min(first + 20, numbers.stop))
            requests = (cluster.spec_of(n, sizes[n % len(sizes)]) for n in batch)
            jobs = stubs[first // 20 % len(stubs)]
            await asyncio.gather(*(jobs.Submit(api.SubmitRequest(spec=spec)) for spec in requests))

    async def fill() -> None:
        await submit(range(len(workers)), (cluster.RANKS,))
        while not all(worker.job_id for worker in workers):
            await asyncio.sleep(0.2)
        await submit(range(len(workers), len(workers) + queued), (1, 2, 4, 8))

    try:
        await within(fill(), cluster.PATIENCE_S)
        return await asyncio.to_thread(look)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _at_scale(
    coordinator: psutil.Process,
    server: psutil.Process,
    visitors: list[Visitor],
    size: str,
    seconds: int,
) -> list[Row]:
    def cores() -> list[float]:
        time.sleep(5)
        before = [cpu_s(process) for process in (coordinator, server)]
        time.sleep(seconds)
        return [
            (cpu_s(p) - was) / seconds for p, was in zip((coordinator, server), before, strict=True)
        ]

    paths = ["/", "/jobs", "/jobs/{}", "/jobs/{}/logs", "/jobs?name=sweep-77&state=queued"]
    alone, done = cores()[0], threading.Event()
    threads = [
        threading.Thread(target=_follow, args=(visitor, paths[n % len(paths)].format(n + 1), done))
        for n, visitor in enumerate(visitors)
    ]
    first = [_opens(visitors[0], path.format(1), 1) for path in paths]
    for thread in threads:
        thread.start()
    watched, own = cores()
    opens = [_opens(visitors[0], path.format(1), 1) for path in paths * 4]
    done.set()
    for thread in threads:
        thread.join()
    added = single(100 * (watched - alone), "%", 1, f"{alone:.2f} to {watched:.2f} of a core")
    return [
        Row(f"A page opens for the first time, with {size}", at_most(1), spread(first)),
        Row(f"A page opens while {len(visitors)} are open", at_most(1), spread(opens)),
        Row("The share of a core that they add to the coordinator", at_most(10, "%"), added),
        Row("The share that they cost the dashboard", None, single(100 * own, "%", 0)),
    ]


def _follow(visitor: Visitor, path: str, done: threading.Event) -> None:
    with contextlib.closing(visitor.follow(path)) as pages:
        next(page for page in pages if done.is_set())


def _opens(visitor: Visitor, path: str, count: int = 9) -> float:
    times = []
    for _ in range(count):
        began = time.perf_counter()
        if (status := visitor.ask(path).status) != 200:
            raise RuntimeError(f"{path} gave {status}")
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def _environment(folder: Path) -> dict[str, str]:
    return os.environ | {"MUSTER_HOME": str(folder / "home"), "OMP_NUM_THREADS": "1"}


@contextlib.contextmanager
def _own(folder: Path) -> Iterator[tuple[dict[str, str], Callable[..., str]]]:
    runs = []

    def begin(*arguments: object) -> str:
        runs.append(start(folder, "run", "--gpus", 0, *arguments))
        cluster.until((folder / f"home/runs/r{len(runs)}/report.json").exists)
        return f"r{len(runs)}"

    try:
        yield _environment(folder), begin
    finally:
        for run in runs:
            run.wait()


@contextlib.contextmanager
def _queued(folder: Path) -> Iterator[tuple[dict[str, str], Callable[..., str]]]:
    with cluster.coordinator(folder) as (_, database):
        join = issuing.token_for(database, Identity("join", "benchmark"), 600).encode()
        mine = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
        env = _environment(folder) | {"MUSTER_TOKEN": mine}

        def begin(*arguments: object) -> str:
            command = [MUSTER, "submit", "--gpus", "0", *map(str, arguments)]
            return subprocess.check_output(command, cwd=folder, env=env, text=True).strip()

        options = "--state-dir", "w", "--join", join, "--allow-root"
        with cluster.daemon(folder, "worker", *options), Client(mine) as client:
            try:
                yield env, begin
            finally:
                for job in client.jobs():
                    client.wait(job.id)


@contextlib.contextmanager
def _served(
    folder: Path, env: dict[str, str], *options: str
) -> Iterator[tuple[psutil.Process, Visitor, str]]:
    command = [MUSTER, "dashboard", "--listen", "127.0.0.1:0", *options]
    env = _environment(folder) | env
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            visitor = Visitor(url := server.stdout.readline().strip())
            visitor.enter()
            yield psutil.Process(server.pid), visitor, url
        finally:
            server.terminate()


if __name__ == "__main__":
    run_part(delay, scale, long)
