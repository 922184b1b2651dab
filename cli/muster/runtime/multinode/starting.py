"""Starting a `muster run` on each node, with the scheduler's own command or with ssh."""

import contextlib
import dataclasses
import json
import os
import queue
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from muster import places
from muster.console.output import say
from muster.errors import BadInput, Unreachable
from muster.runtime import roles
from muster.runtime.batch import hosts, srun
from muster.runtime.batch.schedulers import Allocation, Scheduler
from muster.runtime.foreground import has_terminal
from muster.runtime.roles import Start
from muster.spec.job_spec import portable_environment
from muster.spec.options import RunOptions
from muster_proto import specs
from muster_proto.rpc import meeting
from muster_proto.rpc.channels import users_environment
from muster_worker.preflight import network

# From node 0's end until what stands for the other nodes is killed.
LINGER_S = 5.0

_SSH = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=10")
# Their commands are not known to pass standard input on.
_TICKET_IN_A_FILE = (Scheduler.PBS, Scheduler.LSF)


class _Child:
    """A process that stands for one node, or under srun for all."""

    def __init__(self, command: Sequence[str], ticket: bytes | None, env: dict[str, str]) -> None:
        self.program = os.path.basename(command[0])
        try:
            self.process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL if ticket is None else subprocess.PIPE,
                start_new_session=True,  # or it would hear Ctrl-C twice, and ssh would die of it
            )
        except OSError as error:
            raise BadInput(
                f"cannot start the other nodes with {command[0]}: {error.strerror}"
            ) from error
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        if ticket is not None:
            self._lines.put(ticket)
            threading.Thread(target=self._write, daemon=True).start()

    def tell(self, message: dict[str, Any]) -> None:
        self._lines.put(json.dumps(message).encode())

    def let_go(self) -> None:
        self._lines.put(None)

    def _write(self) -> None:
        assert self.process.stdin, "it was given a ticket"
        with contextlib.suppress(OSError), self.process.stdin as pipe:
            for line in iter(self._lines.get, None):
                pipe.write(line + b"\n")
                pipe.flush()


def start_nodes(
    start: Start,
    options: RunOptions,
    arguments: Sequence[str],
    allocation: Allocation | None,
    secret: str,
) -> int:
    """Returns the job's exit code."""
    slurm, env = start.scheduler is Scheduler.SLURM, users_environment()
    counts = srun.gpu_counts() if slurm else {}
    one_step = slurm and not counts
    ticket = _ticket(start, options, arguments, allocation, with_role=not one_step)
    ticket["env"][meeting.SECRET] = secret or secrets.token_hex(32)
    packed, children = json.dumps(ticket).encode(), list[_Child]()
    heard = set[int]()

    def pass_on(number: int, frame: object) -> None:
        typed_again = number == signal.SIGINT and number in heard and has_terminal()
        heard.add(number)
        for child in children:
            child.tell({"signal": number, "typed_again": typed_again})

    def suspend(number: int, frame: object) -> None:
        for child in children:
            child.tell({"suspended": True})
        time.sleep(0.1)  # for the threads that write it
        os.kill(os.getpid(), signal.SIGSTOP)
        for child in children:
            child.tell({"suspended": False})

    for number in (*specs.ENDING_SIGNALS, *specs.WARNING_SIGNALS):
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
            signal.signal(number, pass_on)
    # A scheduler that suspends a batch job does so on every node itself.
    if not allocation or os.isatty(0):
        signal.signal(signal.SIGTSTP, suspend)
    with contextlib.ExitStack() as stack:
        stack.callback(_let_go, children)
        if slurm:
            for rank, names in enumerate([start.hosts] if one_step else zip(start.hosts)):
                command = [*srun.command(names, counts), *_start_command(rank)]
                children.append(_Child(command, packed, srun.environment(env)))
        in_file = start.scheduler in _TICKET_IN_A_FILE
        path = stack.enter_context(_ticket_file(packed)) if in_file else None
        for rank, host in enumerate(() if slurm else start.hosts):
            if _is_here(host):
                children.append(_Child(_start_command(rank), packed, env))
            else:
                command = _remote(start.scheduler, host, _start_command(rank, path))
                children.append(_Child(command, None if path else packed, env))
        return _await_first(children, start.hosts)


def _ticket(
    start: Start,
    options: RunOptions,
    arguments: Sequence[str],
    allocation: Allocation | None,
    *,
    with_role: bool,
) -> dict[str, Any]:
    """Nodes are told their role by the ticket unless one srun starts them all."""
    env, role, gpus = portable_environment(), None, None
    if allocation and _is_the_schedulers(env.get("CUDA_VISIBLE_DEVICES"), allocation, start):
        del env["CUDA_VISIBLE_DEVICES"]
    if start.scheduler is Scheduler.SLURM:
        # srun carries the rest itself.
        env = {n: env[n] for n in ("CUDA_VISIBLE_DEVICES",) if n in env}
        env |= {n: os.environ[n] for n in srun.FOR_THE_RANKS if n in os.environ}
    if with_role and start.hosts[1:]:
        addresses = _addresses_of(start.hosts[0], by_ssh=not start.scheduler)
        role = roles.together(options, start.hosts, secrets.token_hex(8), 0, addresses)
    if allocation and start.scheduler is not Scheduler.SLURM:
        gpus = [sorted(allocation.gpus.get(host, ())) for host in start.hosts]
    # A hostfile need not exist on the other nodes.
    ranks = options.nproc_per_node
    slots = [f"--nproc-per-node={ranks}"] if options.hostfile and ranks and ranks.isdigit() else []
    return {
        "arguments": [*slots, *arguments],
        "folder": os.getcwd(),
        "env": env,
        "role": role and dataclasses.asdict(role),
        "gpus": gpus,
    }


def _is_the_schedulers(visible: str | None, allocation: Allocation, start: Start) -> bool:
    """Whether the list may have been set for this node alone, and so must not go to the others."""
    if visible is None or list(start.hosts) == [allocation.here]:
        return False
    # Only Slurm tells each node its GPUs, to which a user's own list is then held.
    allotted = allocation.gpus.get(allocation.here, ())
    count = len(visible.split(",")) if visible else 0
    return start.scheduler is not Scheduler.SLURM or not allotted or count == len(allotted)


def _is_here(host: str) -> bool:
    return host == "localhost" or hosts.same_host(host, os.uname().nodename)


def _addresses_of(host: str, *, by_ssh: bool) -> list[str]:
    """The name that was given may be known only here, or only to ssh."""
    name = host.rpartition("@")[2]
    if _is_here(host):
        own = [interface.address for interface in network.interfaces()]
        return [os.uname().nodename if name == "localhost" else name, *own]
    settings = ""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        if by_ssh:
            settings = subprocess.run(
                [*_ssh(), "-G", host],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=10,
            ).stdout
    real = [line.split()[1] for line in settings.splitlines() if line.startswith("hostname ")]
    return [
        *real,
        name,
        *(address for known in real or [name] for address in network.resolve(known)),
    ]


def _start_command(rank: int, ticket_file: Path | None = None) -> list[str]:
    """The interpreter may need these to start at all, and not every remote start carries them."""
    needed = [f"{n}={os.environ[n]}" for n in ("LD_LIBRARY_PATH", "PYTHONPATH") if n in os.environ]
    program = [sys.executable, "-m", "muster.start_node", str(rank)]
    return ["/usr/bin/env", *needed, *program, *([str(ticket_file)] if ticket_file else [])]


def _ssh() -> list[str]:
    try:
        return shlex.split(os.environ.get("MUSTER_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise BadInput(f"MUSTER_SSH is no command: {error}") from error


def _remote(scheduler: Scheduler | None, host: str, command: list[str]) -> list[str]:
    if scheduler is Scheduler.PBS:
        # Torque has no pbs_tmrsh, and OpenPBS's pbsdsh has no -h. Neither uses a shell.
        way = ["pbs_tmrsh"] if shutil.which("pbs_tmrsh") else ["pbsdsh", "-h"]
        return [*way, host, *command]
    ways = {Scheduler.LSF: ["blaunch"], Scheduler.GRID_ENGINE: ["qrsh", "-inherit"]}
    return [*(ways[scheduler] if scheduler else [*_ssh(), *_SSH]), host, shlex.join(command)]


@contextlib.contextmanager
def _ticket_file(ticket: bytes) -> Iterator[Path]:
    folder = places.state_folder() / "tickets"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd, name = tempfile.mkstemp(dir=folder)
        with open(fd, "wb") as file:
            file.write(ticket)
    except OSError as error:
        raise BadInput(
            f"cannot write in {folder}: {error.strerror}; "
            "set MUSTER_HOME to a folder that all nodes share"
        ) from error
    path = Path(name)
    # It holds the environment, and a scheduler's SIGKILL would leave it behind.
    expiry = threading.Timer(roles.JOIN_S, path.unlink, kwargs={"missing_ok": True})
    expiry.start()
    try:
        yield path
    finally:
        expiry.cancel()
        path.unlink(missing_ok=True)


def _await_first(children: list[_Child], names: Sequence[str]) -> int:
    first, others = children[0], dict(enumerate(children[1:], 1))
    while (code := first.process.poll()) is None:
        for rank in [rank for rank, child in others.items() if child.process.poll() is not None]:
            child = others.pop(rank)
            why = f"could not be started: {child.program} exited with {child.process.returncode}"
            first.tell({"gone": rank, "why": why})
        with contextlib.suppress(subprocess.TimeoutExpired):
            first.process.wait(0.1)
    if code in (126, 127):
        raise Unreachable(
            f"node {names[0]} has no {sys.executable}; Muster must have one path on all nodes"
        )
    if code == 255:
        raise Unreachable(f"{first.program} could not reach node {names[0]}, or lost it")
    if code < 0:
        say(f"node {names[0]} was lost: {signal.strsignal(-code)}")
    return _code(code)


def _let_go(children: list[_Child]) -> None:
    for child in children:
        child.let_go()
    deadline = time.monotonic() + LINGER_S
    for child in children:
        try:
            child.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.process.kill()
            child.process.wait()


def _code(status: int) -> int:
    return status if status >= 0 else 128 - status
