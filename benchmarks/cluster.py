"""Fault schedules, a coordinator under load, and an idle worker. Everything stays on loopback.

`python benchmarks/cluster.py faults 500`, `... load 32 1000 10`, `... scale` and `... idle 20` run
one part. `... faults 500 2000` runs 500 schedules from seed 2000 on.
"""

import asyncio
import contextlib
import gc
import multiprocessing
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil

from common import (
    MUSTER,
    Row,
    at_most,
    cpu_s,
    megabytes,
    run_part,
    single,
    spread,
    start,
    workplace,
)
from muster_coordinator import lifecycle
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.storage import state_folder, store
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto import service_pb2 as api
from muster_proto.node_pb2 import Assignment, AttemptStatus
from muster_proto.rpc import tokens
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2_grpc import JobsStub, NodesStub
from muster_proto.util.timeouts import within
from muster_proto.watch_pb2 import RankObservation
from muster_worker.attempt.watching import CALM_REPORT_S, SAMPLE_S
from muster_worker.service.pace import Pace

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from machines import machine
from simulation import Violation, simulate

RANKS = 8
USERS = 8
HANGS = 5
LONG_WAIT_S = 3
SUBMIT_EVERY_S = 0.05
# No step of the load may take longer.
PATIENCE_S = 300
# About 5 KiB, as in a login shell with conda and modules.
ENVIRONMENT = [f"VARIABLE_{n}={f'/opt/software/package-{n}/lib:' * 2}".encode() for n in range(75)]


def measure() -> list[Row]:
    return [*faults(), *load(), *scale(), *idle()]


def faults(schedules: int = 10_000, first: int = 0) -> list[Row]:
    """Progress and each broken rule go to standard error, and the run fails at its end."""
    gc.freeze()
    began, jobs, broken = time.process_time(), 0, 0
    for done, seed in enumerate(range(first, first + schedules), 1):
        try:
            jobs += simulate([seed]).total()
        except Violation as violation:
            broken += 1
            print(violation, file=sys.stderr)
        if done % 500 == 0:
            each = f"{(time.process_time() - began) / done * 1000:.0f} ms of CPU each"
            tally = f"{broken} broken, {jobs:,} jobs"
            print(f"seeds {first} to {seed}: {tally}, {each}", file=sys.stderr)
    if broken:
        raise SystemExit(f"{broken:,} of {schedules:,} fault schedules broke a rule")
    took = single(time.process_time() - began, "s", 0, f"of CPU, {jobs:,} jobs")
    return [Row(f"{schedules:,} fault schedules, with no rule broken", None, took)]


def load(workers: int = 1024, queued: int = 10_000, seconds: int = 20) -> list[Row]:
    rows, size = [], f"{workers:,} workers of {RANKS} ranks and {queued:,} jobs queued"
    phases = _under_load(workers, queued, seconds)
    names = size, "ranks waiting on every worker", f"waits of {LONG_WAIT_S} s on every worker"
    for what, phase in zip(names, phases, strict=True):
        median, p99 = (1000 * phase.latencies[int(len(phase.latencies) * s)] for s in (0.5, 0.99))
        cpu = single(phase.cores, "cores", 2, f"{phase.reports:.0f} reports/s")
        submission = single(p99, "ms", 0, f"median {median:.0f}")
        rows += [
            Row(f"The coordinator's CPU, with {what}", at_most(1, "cores"), cpu),
            Row("A submission then, at p99", at_most(100, "ms"), submission),
            Row("Naming a hang then", at_most(3), spread(phase.hangs)),
        ]
    memory = single(max(phase.megabytes for phase in phases), "MB", 0)
    return [*rows, Row("The coordinator's memory", at_most(400, "MB"), memory)]


def scale(workers: int = 32, jobs: int = 1000, seconds: int = 20) -> list[Row]:
    """The nodes, the queue, the history and the rate of submissions all grow tenfold."""
    small, large = (
        _under_load(workers * n, jobs * n, seconds, ended=jobs * n, every_s=0.5 / n)[0].cores
        for n in (1, 10)
    )
    what = f"The coordinator's CPU at 10 times {workers} nodes, {jobs:,} queued and {jobs:,} ended"
    growth = single(large / small, "times", 1, f"{small:.3f} to {large:.3f}")
    return [Row(what, at_most(12, "times"), growth)]


@dataclass
class Phase:
    cores: float
    # Each second.
    reports: float
    # Sorted.
    latencies: list[float]
    hangs: list[float]
    megabytes: float


def _under_load(
    workers: int, queued: int, seconds: int, ended: int = 0, every_s: float = SUBMIT_EVERY_S
) -> list[Phase]:
    """With ranks making progress, then waiting between steps, and then waiting for long."""
    with workplace() as folder:
        _queue_up(folder / "c", workers, queued, ended)
        with coordinator(folder) as (process, database):
            database.rows("PRAGMA synchronous = OFF")  # for this connection alone

            def token(kind: str, name: str) -> tokens.Token:
                return issuing.token_for(database, Identity(kind, name, admin=kind == "user"))

            nodes = [tokens.find_route(token("node", f"node{n}")) for n in range(workers)]
            users = [token("user", f"user{n}") for n in range(USERS)]
            return asyncio.run(_load(process, nodes, users, seconds, every_s))


def _queue_up(state: Path, workers: int, queued: int, ended: int) -> None:
    """Before the coordinator starts, which would wait for the disk after each job.

    Each worker gets one of the oldest, which fill a node.
    """
    state.mkdir(0o700)
    with contextlib.closing(state_folder.open_store(state)) as database:
        database.rows("PRAGMA synchronous = OFF")
        queue, now = SharedQueue(database, time.time()), time.time()
        for number in range(workers + ended + queued):
            spec = spec_of(number, RANKS if number < workers else (1, 2, 4, 8, 8)[number % 5])
            job_id = queue.submit(spec, f"user{number % USERS}", "", uuid.uuid4().hex, now)
            if workers <= number < workers + ended:
                with queue.jobs.changing(now, job := queue.jobs[job_id]):
                    lifecycle.cancel(job, None, now)


def idle(seconds: int = 60) -> list[Row]:
    """On this machine's own hardware, since a simulated one is read far more often."""
    with workplace() as folder, coordinator(folder) as (_, database):
        token = issuing.token_for(database, Identity("join", "benchmark"), 600).encode()
        with daemon(folder, "worker", "--state-dir", "w", "--name", "w", "--join", token) as worker:
            until(database.nodes)
            time.sleep(5)
            before, memory = cpu_s(worker), []
            for _ in range(seconds * 10):
                time.sleep(0.1)
                memory.append(megabytes(worker))
            share = (cpu_s(worker) - before) / seconds
    usual = single(statistics.median(memory), "MB", 0, f"{max(memory):.0f} at the peak")
    return [
        Row(
            "An idle worker's share of a core, with its children",
            at_most(1, "%"),
            single(100 * share, "%"),
        ),
        Row("An idle worker's memory, with its children", at_most(100, "MB"), usual),
    ]


class SyntheticWorker:
    """Answers every order at once. It samples as often as watching.py, and has the real pace."""

    def __init__(self, route: tokens.Route) -> None:
        self.job_id, self.waiting, self.hung, self.reports = "", False, False, 0
        self.waits_long = False
        self._route, self._machine = route, machine(RANKS, lambda a, b: "NV12")
        self._statuses: dict[str, AttemptStatus] = {}
        self._pace = Pace()
        self._reads = False
        self._ranks = [_rank(number) for number in range(RANKS)]

    async def serve(self) -> None:
        async with channel_of(self._route) as channel:
            self._sample()
            assignments: Sequence[Assignment] = []
            async for response in NodesStub(channel).Sync(self._reports()):
                if response.assignments != assignments:
                    assignments = response.assignments
                    self._statuses = {a.attempt_id: self._answer(a) for a in assignments}
                    self._pace.news()
                self._reads, self._pace.gaps = response.wants_readings, response.gaps

    def _sample(self) -> None:
        for status in self._statuses.values():
            for rank in status.ranks if self.hung else ():
                rank.heartbeat.still = True
            self._pace.sample(status)
        period_s = SAMPLE_S if self.waiting or self.hung else CALM_REPORT_S
        asyncio.get_running_loop().call_later(period_s, self._sample)

    def _answer(self, assignment) -> AttemptStatus:
        status = self._statuses.get(assignment.attempt_id)
        if status is None or status.step != assignment.step:
            status = AttemptStatus(attempt_id=assignment.attempt_id, step=assignment.step)
        status.done = True
        if assignment.HasField("survey"):
            status.machine.CopyFrom(self._machine)
        elif assignment.HasField("rehearse") and not status.rehearsals:
            on = assignment.rehearse.placement
            status.rehearsals.add(gpus=on.gpus, env=on.env, outcome=hw.REHEARSAL_OUTCOME_PASSED)
        elif assignment.HasField("stop"):
            status.dumped, status.exit.code, self.hung, self.job_id = True, 1, False, ""
        elif assignment.HasField("launch") and not status.command:
            status.command.append("torchrun")
            status.gpus.extend(self._machine.gpus)
            status.ranks.extend(self._ranks)
            status.done, self.job_id = False, assignment.job_id
        elif assignment.HasField("launch"):
            status.done = False
        return status

    async def _reports(self):
        self._pace.sending(())
        yield api.SyncRequest(machine=self._machine)
        while True:
            await self._pace.until_due()
            for status in self._statuses.values():
                status.sample += bool(status.ranks)
                for rank in status.ranks:
                    self._advance(rank, status.sample)
            self._pace.sending(self._statuses.values())
            self.reports += 1
            due = self._reads and self.reports % 2
            readings = [_reading(index, self.reports) for index in range(RANKS) if due]
            yield api.SyncRequest(
                attempts=self._statuses.values(), readings=readings, prepares_together=True
            )

    def _advance(self, rank: RankObservation, sample: int) -> None:
        beat = rank.heartbeat
        beat.beat = sample
        if not self.hung:
            sample = int(time.monotonic() / LONG_WAIT_S) if self.waits_long else sample
            beat.progress = beat.groups[0].entered = sample
            beat.pace.step = beat.pace.loss_step = 3 * sample
            beat.pace.steps_per_s, beat.pace.loss = 3, 1 / sample
        beat.ClearField("collectives")
        beat.ClearField("call")
        beat.still = self.hung or self.waits_long
        # In the hang, rank 3 has entered another collective than the rest.
        if self.hung or (self.waiting and rank.rank):
            op = "broadcast" if self.hung and rank.rank == 3 else "all_reduce"
            beat.call.name, beat.call.communicates = op, True
            beat.collectives.add(group="0", sequence=beat.progress, op=op, pending=True, nccl=True)


def _reading(index: int, count: int) -> hw.Gpu:
    use, holder = 90 + (index + count) % 10, hw.Holder(pid=1000 + index)
    return hw.Gpu(
        index=index, utilisation_percent=use, used_bytes=6 << 30, temperature_c=70, holders=[holder]
    )


def _rank(number: int) -> RankObservation:
    rank = RankObservation(rank=number, pid=1000 + number, has_torch=True)
    beat = rank.heartbeat
    beat.rank, beat.world_size, beat.torch = number, RANKS, "2.8.0"
    beat.joining = beat.joined = beat.recorder = beat.nccl = True
    beat.groups.add(name="0", ranks=range(RANKS), timeout_s=600)
    for depth in range(12):
        beat.stack.add(file=f"/project/models/layer{depth}.py", line=depth, function="forward")
    return rank


def spec_of(number: int, gpus: int) -> job_pb2.JobSpec:
    return job_pb2.JobSpec(
        name=f"sweep-{number}",
        command=[b"train.py", f"--seed={number}".encode()],
        python="/opt/conda/bin/python",
        workdir=b"/project",
        environment=[*ENVIRONMENT, f"USER=user{number % USERS}".encode()],
        gpus=job_pb2.GpuRequest(min=gpus, max=gpus),
        time_limit_s=(None, 3600 * (1 + number % 24))[number % 2],
    )


async def _load(
    process: psutil.Process,
    nodes: list[tokens.Route],
    people: list[tokens.Token],
    seconds: int,
    every_s: float,
) -> list[Phase]:
    workers = [SyntheticWorker(route) for route in nodes]
    tasks: list[asyncio.Task] = []
    watcher = JobsStub(channel_of(tokens.find_route(people[0])))
    # In a process of their own, users do not wait for the workers' event loop.
    apart = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    async def all_running() -> None:
        # A few at a time. gRPC drops calls that wait for long, and unlike real ones these give up.
        for first in range(0, len(workers), 64):
            joining = workers[first : first + 64]
            tasks.extend(asyncio.create_task(worker.serve()) for worker in joining)
            while not all(worker.job_id for worker in joining):
                await asyncio.sleep(0.05)

    async def hang(worker: SyntheticWorker) -> float:
        job_id, began, worker.hung = worker.job_id, time.perf_counter(), True
        follow = watcher.Follow(api.FollowRequest(job_id=job_id), timeout=60)
        async for response in follow:
            if any(found.code == "collective-mismatch" for found in response.report.findings):
                return time.perf_counter() - began
        raise RuntimeError(f"the hang of job {job_id} was not named")

    async def steady(hanging: list[SyntheticWorker]) -> Phase:
        began, before = time.perf_counter(), cpu_s(process)
        reports = sum(worker.reports for worker in workers)
        hangs = asyncio.gather(*map(hang, hanging))
        latencies = await asyncio.wrap_future(apart.submit(_latencies, people, seconds, every_s))
        took = time.perf_counter() - began
        cores = (cpu_s(process) - before) / took
        rate = (sum(worker.reports for worker in workers) - reports) / took
        return Phase(cores, rate, latencies, await hangs, megabytes(process))

    try:
        await within(all_running(), PATIENCE_S)
        gc.freeze()  # or the workers, unlike real ones, would all pause together
        await asyncio.wrap_future(apart.submit(_latencies, people, 0, every_s))
        progressing = await steady(workers[:HANGS])
        for worker in workers:
            worker.waiting = True
        waiting = await steady(workers[-HANGS:])
        for worker in workers:
            worker.waits_long = True
        return [progressing, waiting, await steady(workers[HANGS : 2 * HANGS])]
    finally:
        apart.shutdown(wait=False)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _submit(user: JobsStub, number: int, gpus: int) -> str:
    request = api.SubmitRequest(spec=spec_of(number, gpus), request_key=uuid.uuid4().hex)
    return (await user.Submit(request, timeout=PATIENCE_S)).job_id


def _latencies(people: list[tokens.Token], seconds: int, every_s: float) -> list[float]:
    """On a timetable, so that a pause of the coordinator's delays every submission due in it."""

    async def submit_all() -> list[float]:
        channels = [channel_of(tokens.find_route(person)) for person in people]
        await asyncio.gather(*(channel.channel_ready() for channel in channels))
        users, began = list(map(JobsStub, channels)), time.perf_counter()

        async def submit(number: int) -> float:
            due = began + number * every_s
            await asyncio.sleep(due - time.perf_counter())
            await _submit(users[number % USERS], number, RANKS)
            return time.perf_counter() - due

        return sorted(await asyncio.gather(*map(submit, range(int(seconds / every_s)))))

    return asyncio.run(submit_all())


def channel_of(route: tokens.Route) -> grpc.aio.Channel:
    # Each has a connection of its own, as it would from its own machine.
    options = (*route.options, ("grpc.use_local_subchannel_pool", 1))
    return grpc.aio.secure_channel(route.target, route.credentials, options)


@contextlib.contextmanager
def daemon(folder: Path, *arguments: object) -> Iterator[psutil.Process]:
    process = start(folder, *arguments)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def coordinator(folder: Path) -> Iterator[tuple[psutil.Process, store.Store]]:
    with daemon(folder, "coordinator", "--state-dir", "c", "--listen", "127.0.0.1:0") as process:
        token = [MUSTER, "token", "join", "--state-dir", folder / "c"]
        until(lambda: subprocess.run(token, capture_output=True).returncode == 0)
        with contextlib.closing(store.Store(folder / "c" / store.FILE)) as database:
            yield process, database


def until(condition) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("a daemon did not start")
        time.sleep(0.2)


if __name__ == "__main__":
    run_part(faults, load, scale, idle)
