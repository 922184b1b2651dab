"""The shim's loop.

The worker's first message says what to start, and its second is the program's order, with the
GPU claims that the shim then holds too. A question for the program may come between them. The
socket is also a lifeline: when it closes, the job ends. Only a service's job, once ordered, is
`detached` and runs on for the next worker to adopt.
"""

import contextlib
import fcntl
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from muster_worker.programs import system
from muster_worker.programs.channel import Channel
from muster_worker.sentinel.muster_sentinel import record
from muster_worker.shim import (
    CANNOT_ENTER,
    CONTROL,
    EVENTS,
    LOCK,
    STOPPING,
    WORK,
    apptainer,
    bounds,
    cgroup,
    logfile,
    processes,
    rank_streams,
)
from muster_worker.shim.copier import Copier
from muster_worker.shim.messages import Ended, Event, Lost, Request, Start, Stopping
from muster_worker.shim.output import Relay
from muster_worker.shim.signals import Signals
from muster_worker.shim.teardown import Teardown, descendants, rank_processes

if TYPE_CHECKING:
    from muster_worker.programs.messages import LaunchOrder

RESERVED_BYTES = 128 << 10
MAX_EVENT_BYTES = 16 << 20
# After one rank fails, the others get a moment to fail in their own words.
AFTER_FAILURE_S = 0.3
ORPHAN_GRACE_S = 2.0
OUTPUT_PATIENCE_S = 5.0


class Shim:
    def __init__(self, worker: Channel, start: Start) -> None:
        self._worker, self._start = worker, start
        self._folder = Path(start["folder"])
        lock = os.open(self._folder / LOCK, os.O_WRONLY | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.write(lock, str(os.getpid()).encode())
        self._events = os.open(self._folder / EVENTS, os.O_WRONLY | os.O_CREAT, 0o600)
        self._warnings: set[str] = set()
        with self._warning_that("a full disk could lose the job's exit code"):
            os.posix_fallocate(self._events, 0, RESERVED_BYTES)
        self._events_size = self._signals_sent = 0
        self._control = os.open(self._folder / CONTROL, os.O_RDWR | os.O_NONBLOCK)
        self._log = logfile.Writer(start["logs"], start["attempt"])
        self._relay = Relay(self._log, start["echo"])
        self._selector = selectors.DefaultSelector()
        self._cgroup = None
        with self._warning_that("the job has no cgroup"):
            self._cgroup = cgroup.create(f"muster-{os.getpid()}")
        self._bounds = start.get("bounds")
        self._signals = Signals(scheduled=start["scheduled"])
        self._leaders: list[int] = []
        # In a container: the program, and the processes that keep the container up.
        self._entered = 0
        self._runtime: set[int] = set()
        self._claims: list[int] = []
        self._ordered = self._abandoned = self._released = False
        self._copier: Copier | None = None
        self._rescue = ""
        self._code: int | None = None
        self._failed_at: float | None = None
        self._teardown: Teardown | None = None

    def run(self) -> None:
        self._handle_signals()
        system.adopt_orphans()
        try:
            if self._bounds:
                bounds.impose(self._cgroup, self._bounds)
        except OSError as error:
            self._end(Ended(event="ended", error=f"cannot limit its cores and memory: {error}"))
            return
        try:
            self._spawn()
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            why = getattr(error, "strerror", error)
            self._end(Ended(event="ended", error=f"cannot start {self._interpreter()[0]}: {why}"))
            return
        self._selector.register(self._worker.socket, selectors.EVENT_READ, self._hear_worker)
        self._selector.register(self._program.socket, selectors.EVENT_READ, self._hear_program)
        self._selector.register(self._control, selectors.EVENT_READ, self._hear_control)
        if self._start["program"] == "command":
            with self._warning_that("the log cannot tell the ranks apart"):
                offers = rank_streams.listen(self._folder, self._start["account"])
                self._selector.register(
                    offers, selectors.EVENT_READ, lambda: rank_streams.take(offers, self._relay)
                )
        self._take_order()
        while not (self._teardown and self._teardown.advance(time.monotonic())):
            pressing = self._teardown or self._failed_at or self._signals.is_holding
            self._step(0.02 if pressing else 1.0)
        self._step(0)
        self._finish_output()
        tails, survivors = self._relay.tails(), self._teardown.survivors
        self._end(Ended(event="ended", code=self._code, tails=tails, survivors=survivors))
        for claim in self._claims:
            os.close(claim)
        # Until a worker has taken the result, the beacon must say that it is not lost.
        while (
            self._start["detached"]
            and self._ordered
            and not self._released
            and self._folder.exists()
        ):
            self._step(1.0)
        if self._abandoned:
            if self._rescue:
                with contextlib.suppress(OSError):  # nobody is left to tell
                    logfile.copy_attempt(self._start["logs"], self._rescue, self._start["attempt"])
            shutil.rmtree(self._start["scratch"], ignore_errors=True)

    def _end(self, event: Ended) -> None:
        if self._cgroup and self._bounds:
            with self._warning_that("it is not known whether the job passed its memory limit"):
                event["over_memory"] = bounds.over_memory(self._cgroup, self._bounds)
        if self._cgroup:
            with self._warning_that("the job's cgroup stays behind"):
                self._cgroup.rmdir()
        event["warnings"], event["lost_output"] = sorted(self._warnings), self._lost_output()
        if not self._record(event):
            event["tails"] = {}  # the exit code still fits in the reserved space
            self._record(event)

    @contextlib.contextmanager
    def _warning_that(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._warnings.add(f"{consequence}: {error}")

    def _kill_cgroup(self) -> None:
        if self._cgroup:
            with self._warning_that("the job's cgroup could not be killed"):
                cgroup.kill(self._cgroup)

    def _handle_signals(self) -> None:
        reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._selector.register(
            reader,
            selectors.EVENT_READ,
            lambda: self._signals.witness(os.read(reader, 512), time.monotonic()),
        )
        # The worker decides what these mean. Handlers, unlike SIG_IGN, are not inherited.
        for number in (signal.SIGCHLD, *system.JOB_SIGNALS):
            signal.signal(number, lambda *_: None)

    def _interpreter(self) -> list[str]:
        container = self._start.get("container")
        enter = apptainer.command(container, self._start["workdir"]) if container else []
        return [*enter, self._start["python"]]

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        streams = {n: system.open_stream(n in self._relay.terminals()) for n in (1, 2)}
        starter = Path(system.__file__).with_name("start.py")
        self._process = subprocess.Popen(
            [*self._interpreter(), "-u", starter, self._start["program"], str(theirs.fileno())],
            env=self._start["env"],
            stdout=streams[1][1],
            stderr=streams[2][1],
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            preexec_fn=self._become_the_job,
        )
        theirs.close()
        self._program = Channel(ours)
        for number, (reader, writer) in streams.items():
            os.close(writer)
            self._relay.add(reader, -1, number)
        self._relay.start()

    def _lost_output(self) -> list[Lost]:
        lost: dict[str, Lost] = {}
        for each in list(self._relay.lost.values()):  # both streams may lead to one file
            lost.setdefault(each["path"], each | {"bytes": 0})["bytes"] += each["bytes"]
        log = Lost(
            path=f"its log in {self._folder}", bytes=self._log.lost_bytes, reason=self._log.why
        )
        copy = self._copier and self._copier.lost(self._relay.copied_bytes)
        return [*lost.values(), *([log] if log["bytes"] else []), *([copy] if copy else [])]

    def _finish_output(self) -> None:
        """A terminal may take its time. A file that blocks must not keep the job for ever."""
        deadline = time.monotonic() + OUTPUT_PATIENCE_S
        while not self._abandoned and (
            not self._relay.finish(0.1) or (self._copier and descendants())
        ):
            self._step(0.01)
            if self._copier and time.monotonic() > deadline:
                processes.send(descendants(), signal.SIGKILL)
                if time.monotonic() > deadline + OUTPUT_PATIENCE_S:
                    return

    def _become_the_job(self) -> None:
        try:
            if self._cgroup:
                cgroup.join(self._cgroup)
        except OSError as error:  # this is the child, which can speak only in the job's output
            os.write(2, os.fsencode(f"muster: the job runs outside {self._cgroup}: {error}\n"))
        if self._bounds and self._bounds["cores"]:
            os.sched_setaffinity(0, self._bounds["cores"])
        system.block_job_signals()
        self._become_the_owner()

    def _become_the_owner(self) -> None:
        """Runs in a child. Only the owner may enter the folder or start the interpreter."""
        if self._start["umask"] is not None:
            os.umask(self._start["umask"])
        if account := self._start["account"]:
            os.setgroups(account["groups"])
            os.setgid(account["gid"])
            os.setuid(account["uid"])
        try:
            os.chdir(self._start["workdir"])
        except OSError as error:
            os.write(2, os.fsencode(f"cannot enter {error.filename}: {error.strerror}\n"))
            os._exit(CANNOT_ENTER)

    def _step(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(timeout_s):
            key.data()
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._process.pid:
                    self._code = os.waitstatus_to_exitcode(child[1])
        overdue = self._failed_at and time.monotonic() >= self._failed_at + AFTER_FAILURE_S
        if not self._teardown and (self._code is not None or overdue):
            self._stop(signal.SIGTERM, self._start["grace_s"])
        self._signals.advance(time.monotonic())
        self._relay.resize()

    def _hear_worker(self) -> None:
        if self._worker.read():
            self._take_order()
            return
        self._selector.unregister(self._worker.socket)
        if not (self._start["detached"] and self._ordered):
            self._abandoned = True
            self._stop(signal.SIGTERM, ORPHAN_GRACE_S)

    def _take_order(self) -> None:
        if (message := self._worker.take()) is None:
            return
        self._ordered, self._claims = not message.get("is_question"), message["fds"]
        order = cast("LaunchOrder", message)  # other orders have nothing for the shim
        self._rescue = order.get("rescue", "")
        if order.get("beacon"):
            beacon = socket.socket(fileno=self._claims.pop())
            beacon.setblocking(False)
            self._selector.register(beacon, selectors.EVENT_READ, lambda: _answer(beacon))
        if order.get("output"):
            path = os.path.join(self._start["workdir"], order["output"])
            self._copier = Copier(path, self._become_the_owner)
            self._relay.copy_to(self._copier.pipe)
        message["terminals"] = self._relay.terminals()
        streams: list[int] = []
        if self._start["program"] == "terminal":
            streams, self._claims = self._claims[:3], self._claims[3:]

        def pass_on() -> None:
            with contextlib.suppress(OSError):
                self._program.send(message, streams)
            for stream in streams:
                os.close(stream)

        # A long order blocks until the program has imported torch and reads it.
        threading.Thread(target=pass_on, daemon=True).start()

    def _hear_program(self) -> None:
        alive = self._program.read()
        try:
            while (event := self._program.take()) is not None:
                self._note(cast(Event, event), event.pop("fds"))
        except (ValueError, KeyError, TypeError, OSError, RecursionError):
            alive = False  # it runs as the job, so it can say anything
        if not alive:
            self._selector.unregister(self._program.socket)

    def _note(self, event: Event, fds: list[int]) -> None:
        if event["event"] == "entered":
            if event["pid"] in descendants() and not self._entered:
                self._entered = event["pid"]
                own = processes.Tree().refresh().below(self._entered)
                self._runtime = set(descendants()) - {self._entered, *own}
            return
        if event["event"] == "started":
            if event["pid"] in descendants():
                self._leaders.append(event["pid"])
            for fd, stream in zip(fds, event["streams"], strict=False):
                self._relay.add(
                    fd, int(event["rank"]), stream, own_tail=stream not in event.get("teed", ())
                )
        if event["event"] == "exited" and event["code"] and not self._failed_at:
            self._failed_at = time.monotonic()
        if event["event"] not in ("stopping", "ended") and self._events_size < MAX_EVENT_BYTES:
            self._record(event)

    def _hear_control(self) -> None:
        for line in os.read(self._control, 1 << 16).splitlines():
            request: Request = json.loads(line)
            if "release" in request:
                self._released = True
            elif "grace_s" in request:
                self._stop(request["signal"], request["grace_s"])
            elif "place" not in request:
                processes.send(descendants(), request["signal"])
            elif request["place"] >= self._signals_sent:
                self._signals_sent = request["place"] + 1
                self._signals.send(self._ranks(), request["signal"], time.monotonic())

    def _ranks(self) -> dict[int, bool]:
        leaders = self._leaders or [self._entered or self._process.pid]
        if self._start["program"] == "terminal":
            # As when a terminal hangs up. A `muster run` among them then ends its own ranks.
            return {pid: False for pid in descendants() if processes.session(pid) == leaders[0]}
        return rank_processes(str(self._folder / WORK), leaders)

    def _stop(self, number: int, grace_s: float) -> None:
        # Muster's own programs have nothing to save, and block the signal.
        is_users = self._start["program"] in ("command", "terminal")
        has_ranks = self._ordered and (self._leaders or is_users)
        deadline = time.monotonic() + (grace_s if has_ranks else 0)
        if self._teardown:
            self._teardown.hurry(deadline)
            return
        reporters = record.pids_in(str(self._folder / WORK))
        gone = [pid for pid in reporters if not processes.is_alive(pid)][-1000:]
        self._record(Stopping(event="stopping", at=time.time(), gone=gone))
        with self._warning_that("a launcher in the job may signal its ranks again"):
            (self._folder / STOPPING).touch()
        ranks = self._ranks()
        # A rank that is already exiting keeps its own exit code.
        living = [pid for pid, exiting in ranks.items() if not exiting]
        self._signals.send(living, number, time.monotonic())
        copier = self._copier.pid if self._copier else 0
        processes.send(set(descendants()) - {copier}, signal.SIGCONT)
        spare = self._runtime | ({self._entered or self._process.pid} if self._leaders else set())
        self._teardown = Teardown(
            ranks, spare, copier, self._kill_cgroup, self._start["patience_s"], deadline
        )

    def _record(self, event: Event) -> bool:
        line = json.dumps(event).encode() + b"\n"
        whole = False
        with self._warning_that("an event of the job was not recorded"):
            whole = os.pwrite(self._events, line, self._events_size) == len(line)
        if whole:
            self._events_size += len(line)
        with contextlib.suppress(OSError):
            self._worker.socket.send(b".", socket.MSG_DONTWAIT)
        return whole


def _answer(beacon: socket.socket) -> None:
    with contextlib.suppress(OSError):
        beacon.accept()[0].close()


def main() -> None:
    worker = Channel.inherited(int(sys.argv[-1]))
    Shim(worker, cast(Start, worker.receive())).run()
    os._exit(0)  # the relay's thread may be blocked on a terminal
