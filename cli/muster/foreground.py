"""Passing this process's signals on to the job that it runs in the foreground."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import Any

from muster.local import LocalCluster
from muster.render.terminal import say
from muster_proto.service_pb2 import CancelRequest, SignalRequest

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# Schedulers warn with these, so that a script can save its state and go on.
PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2)


@contextlib.contextmanager
def signals_to(cluster: LocalCluster, job_id: str) -> Iterator[None]:
    loop = asyncio.get_running_loop()
    calls: list[Any] = []
    ending = False

    def end(number: int) -> None:
        nonlocal ending
        # A repeated SIGTERM is usually one request that arrived by two ways; Ctrl-C is meant.
        if ending and number != signal.SIGINT:
            return
        if not ending:
            hint = "; press Ctrl-C again to kill it at once" if number == signal.SIGINT else ""
            say(f"stopping the job on {signal.Signals(number).name}{hint}")
        ending = True
        calls.append(cluster.jobs.Cancel(CancelRequest(job_id=job_id, signal=number)))

    def pass_on(number: int) -> None:
        calls.append(cluster.jobs.Signal(SignalRequest(job_id=job_id, signal=number)))

    def suspend(number: int) -> None:
        # The ranks are in sessions of their own, so Ctrl-Z does not reach them.
        cluster.worker.suspend(True)
        os.kill(os.getpid(), signal.SIGSTOP)
        cluster.worker.suspend(False)

    handlers: dict[int, Callable[[int], None]] = {signal.SIGTSTP: suspend}
    handlers |= dict.fromkeys(ENDING, end) | dict.fromkeys(PASSED_ON, pass_on)
    for number, handler in handlers.items():
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
            loop.add_signal_handler(number, handler, number)
    try:
        yield
    finally:
        # The job has ended. Nothing may now keep its report from being written.
        for number in handlers:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)
