"""What `make demo-lab` runs: a simulated lab on loopback, a few jobs, and its dashboard."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from muster import Client

EXAMPLES = Path(__file__).resolve().parent
MUSTER = sys.executable, "-m", "muster"
NODES = {"ampere": "eight-a100.yaml", "pascal": "four-1080ti.yaml"}
# Each job's name, its script's arguments, and its options.
JOBS = [
    ("baseline", ["--lr", 0.02], {"gpus": 2, "node": "ampere", "time": "2h"}),
    ("higher-lr", ["--lr", 0.2], {"gpus": 1, "node": "pascal", "time": "45m"}),
    (
        "hangs",
        ["--hang-in-epoch", 4],
        {"gpus": 2, "node": "ampere", "time": "1h", "hang_timeout": "5m"},
    ),
    ("large", ["--epochs", 20], {"gpus": 7, "node": "ampere", "time": "30m"}),
    ("follow-up", ["--epochs", 20], {"gpus": 4, "node": "ampere", "time": "3h"}),
]


def start(stack: contextlib.ExitStack, log: Path, *arguments: object) -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C leaves it to end the jobs first."""
    process = subprocess.Popen(
        [*MUSTER, *map(str, arguments)],
        stderr=stack.enter_context(log.open("a")),
        start_new_session=True,
    )
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def until(condition, log: Path):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        if time.monotonic() > deadline:
            sys.exit(f"The lab did not start:\n{log.read_text()}")
        time.sleep(0.2)
    return result


def token(state: Path, *kind: str) -> str:
    made = subprocess.run([*MUSTER, "token", *kind, "--state-dir", state], capture_output=True)
    return made.stdout.decode().strip()


def end_jobs(client: Client) -> None:
    """A cluster's jobs outlive its daemons."""
    jobs = [job.id for job in client.jobs()]
    for job in jobs * 2:
        client.cancel(job)
    for job in jobs:
        client.wait(job)


def main(stack: contextlib.ExitStack) -> None:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="muster-lab-")))
    state, log = folder / "coordinator", folder / "daemons.log"
    os.environ.update(MUSTER_HOME=str(folder / "home"), OMP_NUM_THREADS="1")
    os.chdir(EXAMPLES)
    start(stack, log, "coordinator", "--state-dir", state, "--listen", "127.0.0.1:0")
    join = folder / "join"
    join.write_text(until(lambda: token(state, "join"), log))
    for name, machine in NODES.items():
        options = "--name", name, "--join-file", join, "--simulate", EXAMPLES / machine
        start(stack, log, "worker", "--state-dir", folder / name, *options, "--allow-root")
    mine = os.environ["MUSTER_TOKEN"] = token(state, "user", getpass.getuser(), "--admin")
    client = stack.enter_context(Client())
    until(lambda: len(client.nodes()) == len(NODES), log)
    stack.callback(end_jobs, client)
    for name, arguments, options in JOBS:
        client.submit("live.py", *arguments, name=name, metric="val_acc", **options)
    (folder / "token").write_text(mine)
    print(
        "A simulated lab: its jobs train on the CPU, and one of them will hang. Ctrl-C ends it.\n"
        f"In another terminal: MUSTER_TOKEN=$(cat {folder / 'token'}) {' '.join(MUSTER)} top",
        file=sys.stderr,
    )
    if start(stack, log, "dashboard", *sys.argv[1:]).wait():
        sys.exit(log.read_text().splitlines()[-1])


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    with contextlib.ExitStack() as everything:
        main(everything)
