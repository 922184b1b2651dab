"""Runs torchrun, and tells the shim of each rank's start, output and exit.

torchrun starts ranks through subprocess.Popen in every version, so that is where this looks in.
"""

from __future__ import annotations

import importlib
import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from typing import Any, TextIO

from . import slim_torch
from .channel import Channel, take_order
from .importing import quickly, without
from .messages import Exited, Started
from .system import die_with_parent, open_stream, unblock_job_signals

# Slurm counts one task on each node. Scripts that ask it for their rank must get the rank's.
_SLURM = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NODEID": "GROUP_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    "SLURM_NNODES": "GROUP_WORLD_SIZE",
    "SLURM_JOB_NUM_NODES": "GROUP_WORLD_SIZE",
    "SLURM_STEP_NUM_NODES": "GROUP_WORLD_SIZE",
}


def _become_a_rank() -> None:
    die_with_parent()
    unblock_job_signals()


class _Rank(subprocess.Popen):  # type: ignore[type-arg]  # not generic before Python 3.9
    channel: Channel
    order: dict[str, Any]
    running: set[int] = set()  # noqa: RUF012
    exited = threading.Condition()
    # Where --tee copies each of the ranks' files to.
    teed: dict[str, TextIO] = {}  # noqa: RUF012

    def __init__(self, *args: Any, **options: Any) -> None:
        self._is_rank = "TORCHELASTIC_RUN_ID" in (options.get("env") or ())
        if not self._is_rank:
            super().__init__(*args, **options)
            return
        env = options["env"]
        env.update(self.order["rank_env"])
        if "SLURM_JOB_ID" in env:
            env.update({name: env[ours] for name, ours in _SLURM.items() if ours in env})
            each = f"{env['LOCAL_WORLD_SIZE']}(x{env.get('GROUP_WORLD_SIZE', 1)})"
            env["SLURM_TASKS_PER_NODE"] = env["SLURM_STEP_TASKS_PER_NODE"] = each.replace(
                "(x1)", ""
            )
        env[self.order["store_variable"]] = f"{env['MASTER_PORT']}:{env['TORCHELASTIC_RUN_ID']}"
        # Each rank has its own streams, so that its lines and last words are known to be its own.
        streams = {number: open_stream(number in self.order["terminals"]) for number in (1, 2)}
        teed = []
        for number, name in ((1, "stdout"), (2, "stderr")):
            if options.get(name) is None:
                options[name] = streams[number][1]
            else:
                teed.append(number)
                copy = os.fdopen(os.dup(streams[number][1]), "w", 1, errors="replace")
                self.teed[getattr(options[name], "name", "")] = copy
        options["preexec_fn"] = _become_a_rank
        super().__init__(*args, **options)
        rank = int(env["RANK"])
        started = Started(event="started", rank=rank, pid=self.pid, streams=[1, 2], teed=teed)
        self.channel.send(started, [reader for reader, _ in streams.values()])
        for ends in streams.values():
            for fd in ends:
                os.close(fd)
        self.running.add(self.pid)
        threading.Thread(target=self._report_exit, args=(rank,), daemon=True).start()

    def _report_exit(self, rank: int) -> None:
        code = self.wait()
        self.channel.send(Exited(event="exited", rank=rank, code=code, at=time.time()))
        with self.exited:
            self.running.discard(self.pid)
            self.exited.notify_all()

    def poll(self) -> int | None:
        # The shim owns teardown. If torchrun saw a failure first, it would signal the other ranks
        # too, and a script's checkpoint handler would run twice.
        if self._is_rank:
            # torchrun asks often, to see the end at once. Waiting here spares the ranks that CPU.
            with self.exited:
                if not self.exited.wait_for(lambda: not self.running, 1 / (len(self.running) or 1)):
                    return None
        return super().poll()


def _tee_by_rank(tail_log: Any) -> None:
    """torchrun would copy all ranks' files to its own two streams."""
    tail = tail_log.tail_logfile

    def tail_logfile(**options: Any) -> None:
        if options.get("dst") in (sys.stdout, sys.stderr):
            options["dst"] = _Rank.teed.get(options.get("file", ""), options["dst"])
        tail(**options)

    tail_log.tail_logfile = tail_logfile


def _import_torchrun(channel: Channel) -> None:
    # Node 0's store may close while another node is still leaving, which torch logs with a stack.
    settings = {"TORCH_CPP_LOG_LEVEL": "ERROR", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # Only torch's own start gives torchrun's log a handler.
    slim = not (os.environ.pop(slim_torch.WHOLE_TORCH, "") or "LOGLEVEL" in os.environ)
    try:
        with quickly(**settings), without("numpy"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # each rank will give the same ones
            if slim and slim_torch.is_tested():
                slim_torch.load()
            importlib.import_module("torch.distributed.run")
    except Exception:
        if not slim:
            channel.receive()  # one that was started on a guess must not speak
            raise
        # Such as a build whose libraries only torch's own start can find.
        os.set_inheritable(channel.socket.fileno(), True)
        os.environ[slim_torch.WHOLE_TORCH] = "1"
        os.execv(sys.executable, [sys.executable, "-u", *sys.argv])


def main(channel: Channel) -> int:
    subprocess.Popen = _Rank  # type: ignore[misc]
    _import_torchrun(channel)
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing import tail_log
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if "LOGLEVEL" not in os.environ:
        logging.disable(logging.ERROR)  # Muster reports the failure, without torchrun's banner

    _tee_by_rank(tail_log)
    sys.argv[0] = "torchrun"  # for its message about an option that this version lacks
    _Rank.channel, _Rank.order = channel, take_order(channel)
    try:
        run.run(run.parse_args(_Rank.order["arguments"]))
    except ChildFailedError:
        return 1
    return 0
