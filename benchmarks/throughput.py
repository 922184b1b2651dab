"""How fast short jobs go through one node of eight simulated GPUs, beside Slurm.

A job asks for one GPU. It is a shell under `--exec` or `sbatch --wrap`, which sleeps and then
appends its GPU's number to a file. The time runs from the first submission, in a loop, to the last
such line. A fresh node has joined and probed its pairs, but must still rehearse on each GPU.

`python benchmarks/throughput.py short`, `... empty 200`, `... torchrun` and `... slurm` run a part.
"""

import contextlib
import getpass
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cluster import coordinator, daemon, until
from common import Figure, Row, at_least, at_most, run_part, single, spread, workplace, write
from muster import Client
from muster_coordinator.auth import issuing
from muster_coordinator.auth.credentials import Identity
from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from preflight import eight_gpus

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from system.schedulers_bed import DAEMONS, Slurm

GPUS, JOBS, JOB_S = 8, 48, 3
IDEAL_S = JOBS * JOB_S / GPUS
PATIENCE_S = 300
EMPTY = "echo $CUDA_VISIBLE_DEVICES >> done"
SHORT = f"sleep {JOB_S}; {EMPTY}"
# torchrun imports torch. The script does not.
SCRIPT = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], file=open('done', 'a'))"
SHORT_JOBS = f"{JOBS} jobs of {JOB_S} s, beside the ideal {IDEAL_S:.0f} s"

Submit = Callable[[int], object]


def measure() -> list[Row]:
    return [*short(), *empty(), *torchrun(), *slurm()]


def short(runs: int = 3) -> list[Row]:
    fresh, again = [], []
    for _ in range(runs):
        with workplace() as folder, _node(folder) as client:
            for times in (fresh, again):
                times.append(_through(folder, JOBS, _shells(client, folder, SHORT))[0] / IDEAL_S)
    return [
        Row(f"{SHORT_JOBS}, on a fresh node", at_most(1.3, "times"), spread(fresh, "times")),
        Row("The same, with the rehearsals cached", None, spread(again, "times")),
    ]


def empty(jobs: int = 200, runs: int = 3) -> list[Row]:
    with workplace() as folder, _node(folder) as client:
        _rehearse_each_gpu(client, folder)
        results = [_through(folder, jobs, _shells(client, folder, EMPTY)) for _ in range(runs)]
        _wait_for_all(client)
        attempts = [
            client.status(job.id).attempts[0] for job in client.jobs(ended=True, limit=jobs)
        ]
    at_once = [sum(a.began_at <= b.began_at < a.ended_at for a in attempts) for b in attempts]
    rates = spread([60 * jobs / seconds for seconds, _ in results], "a minute", 0)
    used = single(min(gpus for _, gpus in results), "", 0)
    return [
        Row("Empty jobs, with the rehearsals cached", at_least(600, "a minute"), rates),
        Row(
            "The most GPUs that are given out at once",
            at_least(GPUS, ""),
            single(max(at_once), "", 0),
        ),
        # Preflight picks the first that is free, and such a job soon leaves it.
        Row("The different GPUs that they run on", None, used),
    ]


def torchrun(jobs: int = 32) -> list[Row]:
    with workplace() as folder, _node(folder) as client:
        _rehearse_each_gpu(client, folder)
        script = write(folder / "job.py", SCRIPT)
        seconds, _ = _through(
            folder,
            jobs,
            lambda n: [client.submit(script, workdir=folder, gpus=1) for _ in range(n)],
        )
    return [Row("Empty scripts under torchrun", None, single(60 * jobs / seconds, "a minute", 0))]


def slurm(jobs: int = 48) -> list[Row]:
    """As the system tests set it up: it schedules at once, and tests no GPU."""
    if os.geteuid() or not DAEMONS.is_dir():
        return [Row("Slurm", None, Figure(None, "", "run `make test-system` first, as root"))]
    with workplace() as folder, contextlib.closing(Slurm(folder, os.environ, gpus=GPUS)) as site:

        def batches(command: str) -> Submit:
            one = f"sbatch -Q -w n1 --gres=gpu:1 -o /dev/null --wrap '{command}'"
            site("while squeue -h | grep -q .; do sleep 1; done")
            return lambda count: site(f"for _ in $(seq {count}); do {one}; done")

        times = _through(folder, JOBS, batches(SHORT))[0] / IDEAL_S
        rate = 60 * jobs / _through(folder, jobs, batches(EMPTY))[0]
    return [
        Row(f"Slurm: {SHORT_JOBS}", None, single(times, "times")),
        Row("Slurm: empty jobs", None, single(rate, "a minute", 0)),
    ]


def _through(folder: Path, count: int, submit: Submit) -> tuple[float, int]:
    """The seconds that so many jobs take, and how many GPUs they use."""
    done, began = write(folder / "done", ""), time.time()
    submit(count)
    while len(gpus := done.read_text().splitlines()) < count:
        if time.time() - began > PATIENCE_S:
            raise TimeoutError(f"only {len(gpus)} of {count} jobs ran")
        time.sleep(0.25)
    return done.stat().st_mtime - began, len(set(gpus))


def _shells(client: Client, folder: Path, command: str) -> Submit:
    _wait_for_all(client)
    return lambda count: [
        client.submit("sh", "-c", command, exec=True, workdir=folder, gpus=1) for _ in range(count)
    ]


def _rehearse_each_gpu(client: Client, folder: Path) -> None:
    hold = f"{EMPTY}; until [ $(wc -l < done) = {GPUS} ]; do sleep 0.5; done"
    _through(folder, GPUS, _shells(client, folder, hold))
    _wait_for_all(client)


def _wait_for_all(client: Client) -> None:
    for job in client.jobs():
        client.wait(job.id)
    if failed := [j for j in client.jobs(ended=True) if j.state != job_pb2.JOB_STATE_SUCCEEDED]:
        raise RuntimeError(f"job {failed[0].id} did not succeed: {failed[0].cause}")


@contextlib.contextmanager
def _node(folder: Path) -> Iterator[Client]:
    with coordinator(folder) as (_, database):
        join = issuing.token_for(database, Identity("join", "benchmark"), 600).encode()
        user = issuing.token_for(database, Identity("user", getpass.getuser())).encode()
        options = "--state-dir", "w", "--allow-root", "--join", join, "--simulate"

        def has_probed() -> bool:
            links = [link for node in database.nodes() for link in node.machine.links]
            return bool(links) and all(link.state == hw.LINK_STATE_GOOD for link in links)

        with daemon(folder, "worker", *options, eight_gpus(folder)), Client(user) as client:
            until(has_probed)
            yield client
            _wait_for_all(client)


if __name__ == "__main__":
    run_part(short, empty, torchrun, slurm)
