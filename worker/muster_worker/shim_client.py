"""The worker's end of a shim."""

import asyncio
import contextlib
import fcntl
import json
import logging
import os
import signal
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path

from muster_proto.util.timeouts import within
from muster_worker import shim
from muster_worker.programs.channel import Channel
from muster_worker.programs.messages import Order
from muster_worker.shim import logfile, processes
from muster_worker.shim.messages import (
    Ended,
    Event,
    PassSignal,
    Release,
    Request,
    Stop,
    Suspend,
)
from muster_worker.shim_process import Confinement, Context, ShimProcess, short_lived

log = logging.getLogger("muster")


class Supervised:
    def __init__(self, folder: Path) -> None:
        """Adopts the shim that an earlier worker left in this folder. `start` makes a new one."""
        self.folder, self.work = folder, folder / shim.WORK
        # Open for reading too, so that a write neither blocks nor fails while no shim reads.
        self._control = os.open(self.folder / shim.CONTROL, os.O_RDWR | os.O_NONBLOCK)
        self._offset = self._signals_passed = 0
        self._news = asyncio.Event()
        self._gone = False
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._confinement = Confinement()
        self.pid = _living_shim(folder)
        # The shim's last event, once every process is gone.
        self.end: Ended | None = None

    @classmethod
    def start(cls, program: str, context: Context, *, grace_s: float = 0) -> "Supervised":
        return cls.of(ShimProcess(short_lived(program, context, grace_s)))

    @classmethod
    def of(cls, started: ShimProcess) -> "Supervised":
        self = cls(started.folder)
        self._process, self._channel = started.process, started.channel
        self.pid, self._confinement = started.process.pid, started.spec.context.confinement
        lifeline = started.channel.socket
        asyncio.get_running_loop().add_reader(lifeline, self._on_readable, lifeline)
        return self

    def order(self, order: Order, claims: Sequence[int] = ()) -> None:
        assert self._channel, "an adopted shim has had its order"
        order["env"] = self._confinement.renumber(order["env"])
        with contextlib.suppress(OSError):  # the shim has ended, and its last event says why
            self._channel.send(order, claims)

    def suspend(self, suspended: bool) -> None:
        self._request(Suspend(signal=signal.SIGSTOP if suspended else signal.SIGCONT))

    def pass_signals(self, signals: Sequence[int]) -> None:
        """`signals` is all so far. The shim sends each once, whichever worker asks."""
        for place in range(self._signals_passed, len(signals)):
            self._request(PassSignal(signal=signals[place], place=place))
        self._signals_passed = len(signals)

    def stop(self, number: int = signal.SIGKILL, grace_s: float = 0) -> None:
        """Only the first call signals. Later ones can shorten the grace."""
        self._request(Stop(signal=number, grace_s=grace_s))

    def wake(self) -> None:
        """Make a call of `events` return early."""
        self._news.set()

    async def events(self, timeout_s: float) -> list[Event]:
        """What has happened since the last call, waiting a while if nothing has."""
        if not self._gone:
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._news.wait(), timeout_s)
        self._news.clear()
        self._gone = self._gone or not (self._channel or _living_shim(self.folder))
        gone, events = self._gone, self._read_events()
        for event in events:
            if event["event"] == "ended":
                self.end = event
                for warning in event.get("warnings", ()):
                    log.warning("%s", warning)
        if gone and self.end is None:
            await self._sweep()
            how = (
                "Muster's shim was killed"
                if self._channel
                else "its processes went while the worker was away"
            )
            if self._confinement.scope and not (self.folder / shim.LOCK).exists():
                how = "systemd gave it no scope to run in; the node's journal may say why"
            self.end = Ended(event="ended", error=how, lost=not self._channel)
            events.append(self.end)
        return events

    def output(self) -> str:
        chunks = (chunk.data for chunk, _ in logfile.read(str(self.folder)))
        return b"".join(chunks).decode(errors="replace")

    def last_words(self) -> str:
        """Why a program ended without a result."""
        error = self.end and self.end.get("error")
        return error or self.output().strip().rpartition("\n")[2]

    async def close(self) -> None:
        """End whatever still runs, and wait until it has gone."""
        if self._control < 0:
            return
        self.stop()
        self._request(Release(release=True))
        while not self._gone or self.end is None:
            await self.events(0.1)
        if self._process and self._channel:
            self._process.wait()
            self._channel.socket.close()
        os.close(self._control)
        self._control = -1

    def _request(self, request: Request) -> None:
        with contextlib.suppress(OSError):
            os.write(self._control, json.dumps(request).encode() + b"\n")

    def _on_readable(self, lifeline: socket.socket) -> None:
        try:
            self._gone = not lifeline.recv(4096)
        except OSError:
            self._gone = True
        if self._gone:
            asyncio.get_running_loop().remove_reader(lifeline)
        self._news.set()

    def _read_events(self) -> list[Event]:
        data = b""
        with contextlib.suppress(FileNotFoundError), open(self.folder / shim.EVENTS, "rb") as file:
            file.seek(self._offset)
            while (block := file.read(8192)) and not data.endswith(b"\0"):
                data += block
        whole = data.partition(b"\0")[0].rpartition(b"\n")[0]
        self._offset += len(whole) + bool(whole)
        return [json.loads(line) for line in whole.splitlines()]

    async def _sweep(self) -> None:
        """Kill what a dead shim left, which only its environment still gives away."""
        mark = f"{shim.MARK}={self.folder}\0".encode()
        for _ in range(100):
            pids = [
                p for p in processes.all_pids() if mark in processes.read_proc(f"/proc/{p}/environ")
            ]
            if not pids:
                return
            processes.send(pids, signal.SIGKILL)
            await asyncio.sleep(0.05)


def _living_shim(folder: Path) -> int:
    """Its pid, or zero. The lock cannot be fooled by a reboot or a reused pid."""
    try:
        with open(folder / shim.LOCK) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return int(lock.read() or 0)
    except OSError:
        pass
    return 0
