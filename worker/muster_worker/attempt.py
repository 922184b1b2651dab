"""Carrying out one attempt's orders on this node."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2, text
from muster_proto.node_pb2 import Assignment, AttemptStatus, Placement
from muster_proto.specs import environment_of
from muster_proto.watch_pb2 import RankObservation
from muster_worker import claims, launching
from muster_worker.cache import Cache, software_key
from muster_worker.hardware import Hardware
from muster_worker.hardware.visibility import restrict
from muster_worker.observe.ranks import RankObserver
from muster_worker.probing import Prober
from muster_worker.rehearsing import rehearse
from muster_worker.supervised import Context, Supervised

SAMPLE_S = 0.25
# A suspended or stuck job must not keep the turn from everyone else for ever.
LONGEST_TURN_S = 300.0
# For the other ranks, once one has failed.
FAILURE_GRACE_S = 2.0
# The driver can take long to tear down a large context.
KILL_PATIENCE_S = 30.0


@dataclass(frozen=True)
class Settings:
    name: str
    hardware: Hardware
    # On local disk.
    scratch: Path
    cache: Path
    logs: Path
    # Whether the job's input and output are this process's own.
    attached: bool


class AttemptRunner:
    def __init__(
        self,
        assignment: Assignment,
        settings: Settings,
        gpu_claims: claims.GpuClaims,
        changed: Callable[[], None],
    ) -> None:
        self.status = AttemptStatus(attempt_id=assignment.attempt_id)
        self._assignment, self._settings = assignment, settings
        self._claims, self._changed = gpu_claims, changed
        spec = assignment.spec
        self._context = Context(
            spec.python, os.fsdecode(spec.workdir), environment_of(spec), settings.scratch
        )
        self._ordered = asyncio.Event()
        self._turn: socket.socket | None = None
        self._machine = hw.Machine()
        self._shim: Supervised | None = None
        self._task = asyncio.create_task(self._run())

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._ordered.set()
        if self._shim:
            self._shim.wake()

    def suspend(self, suspended: bool) -> None:
        if self._shim:
            self._shim.send_signal(signal.SIGSTOP if suspended else signal.SIGCONT)

    async def close(self) -> None:
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task
        self._give_turn()
        if self._shim:
            await self._shim.close()

    async def _run(self) -> None:
        while True:
            self._ordered.clear()
            if self._assignment.step == self.status.step:
                await self._ordered.wait()
                continue
            self.status = AttemptStatus(
                attempt_id=self.status.attempt_id, step=self._assignment.step
            )
            try:
                await getattr(self, f"_{self._assignment.WhichOneof('order')}")()
            except Exception as error:  # the job must end with a reason, not wait for ever
                kind = "" if isinstance(error, OSError) else f"{type(error).__name__}: "
                self.status.error = text.printable(f"the worker could not go on: {kind}{error}")
            self.status.done = True
            self._changed()

    def _say(self, activity: str) -> None:
        self.status.activity = activity
        self._changed()

    async def _survey(self) -> None:
        spec, order = self._assignment.spec, self._assignment.survey
        if spec.purpose == job_pb2.PURPOSE_RUN:
            self._stand_by()
        if order.delay_s:
            self._give_turn()
            await asyncio.sleep(order.delay_s)
        cpu_only = spec.gpus.kind == job_pb2.GpuRequest.KIND_COUNT and not spec.gpus.max
        if not cpu_only and not (spec.purpose == job_pb2.PURPOSE_DOCTOR and spec.skip_preflight):
            await self._take_turn()
        hardware = self._settings.hardware
        machine = await hardware.inventory(patient=not cpu_only)
        self._machine = restrict(machine, self._context.env.get("CUDA_VISIBLE_DEVICES"))
        for gpu in self._machine.gpus:
            if rival := self._claims.rival(gpu.uuid):
                gpu.holders.insert(0, rival)
        self._cache = Cache(self._settings.cache, hardware.identity, self._machine)
        if order.forget_good or spec.retest:
            self._cache.forget(faults_too=spec.retest)
        if order.quarantine:
            with self._cache.edit() as memory:
                memory.quarantine.update(order.quarantine)
        self._cache.recall(self._machine)
        self.status.machine.CopyFrom(self._machine)
        self.status.rehearsals.extend(self._cache.rehearsals(self._software()))

    async def _probe(self) -> None:
        prober = Prober(
            self._machine, self._settings.hardware, self._context, self._cache, self._say
        )
        await prober.probe([(pair.a, pair.b) for pair in self._assignment.probe.pairs])
        self.status.machine.CopyFrom(self._machine)

    async def _rehearse(self) -> None:
        placement = self._assignment.rehearse.placement
        if self._claim(placement):
            result = await rehearse(
                self._machine, placement, self._settings.hardware, self._context
            )
            if result.outcome != hw.REHEARSAL_OUTCOME_NOT_STARTED:
                self._cache.remember_rehearsal(self._software(), result)
            self.status.rehearsals.append(result)

    async def _launch(self) -> None:
        assignment = self._assignment
        order = assignment.launch
        if not order.dry_run and not self._claim(order.placement):
            return
        self._give_turn()
        port, port_claim = claims.take_port(assignment.spec.preferred_port)
        with port_claim:
            if assignment.spec.command:
                shown = launching.shown_command(
                    assignment.spec, launching.arguments(assignment, port)
                )
                self.status.command.extend(map(text.printable, shown))
            if order.dry_run:
                return
            shim = self._stand_by()
            held = [*self._claims.fds(), port_claim.fileno()]
            self._changed()
            shim.order(launching.launch_order(assignment, port, shim.work), held)
            health = asyncio.create_task(self._follow_health(list(order.placement.gpus)))
            try:
                await self._watch(shim)
            finally:
                health.cancel()
                await asyncio.wait([health])

    async def _watch(self, shim: Supervised) -> None:
        observer = RankObserver(shim.work, shim.pid)
        signals, stop, due = 0, b"", 0.0
        while shim.end is None:
            observer.note(await shim.events(max(due - time.monotonic(), 0)))
            assignment = self._assignment
            for number in assignment.signals[signals:]:
                shim.send_signal(number)
            signals = len(assignment.signals)
            if assignment.stack_requests > self.status.stack_requests:
                self._report(await observer.sample_with_stacks())
                self.status.stack_requests = assignment.stack_requests
            if assignment.HasField("stop") and stop != assignment.stop.SerializeToString():
                if not stop:
                    self._report(await observer.dump_before_kill(assignment.stop.dump_ranks))
                    self.status.dumped = True
                stop = assignment.stop.SerializeToString()
                shim.stop(assignment.stop.signal, assignment.stop.grace_s)
            if time.monotonic() >= due and shim.end is None:
                due = time.monotonic() + SAMPLE_S
                self._report(observer.sample())
        ranks, end = observer.conclude(shim.end)
        self._report(ranks)
        self.status.exit.CopyFrom(end)

    def _report(self, ranks: list[RankObservation]) -> None:
        self.status.ClearField("ranks")
        self.status.ranks.extend(ranks)
        self.status.sample += 1
        self._changed()

    async def _follow_health(self, indices: list[int]) -> None:
        if indices:
            async with contextlib.aclosing(self._settings.hardware.health(indices)) as updates:
                async for gpus in updates:
                    self.status.ClearField("gpus")
                    self.status.gpus.extend(gpus)

    def _stand_by(self) -> Supervised:
        """torchrun's import, which takes seconds, runs while preflight does."""
        spec = self._assignment.spec
        self._shim = self._shim or Supervised(
            "command" if spec.launcher == job_pb2.LAUNCHER_EXEC else "launcher",
            self._context,
            logs=self._settings.logs,
            attempt=self._assignment.attempt_number,
            echo=self._settings.attached,
            grace_s=spec.shutdown_timeout_s
            if spec.HasField("shutdown_timeout_s")
            else FAILURE_GRACE_S,
            patience_s=KILL_PATIENCE_S,
        )
        return self._shim

    def _claim(self, placement: Placement) -> bool:
        gpus = [gpu for gpu in self._machine.gpus if gpu.index in placement.gpus]
        taken = self._claims.hold(gpu.uuid for gpu in gpus)
        # A GPU that was busy in the survey is shared by choice.
        self.status.claim_lost = any(gpu.uuid in taken and not gpu.holders for gpu in gpus)
        if self.status.claim_lost:
            self._claims.hold(())
        return not self.status.claim_lost

    async def _take_turn(self) -> None:
        """One preflight at a time, so that none probes a GPU as another job claims it."""
        name, began = f"turn/{self._settings.hardware.identity}", time.monotonic()
        while not self._turn and time.monotonic() - began < LONGEST_TURN_S:
            self._turn = claims.take(name)
            if not self._turn:
                if time.monotonic() - began > 1:
                    self._say("waiting for another job's preflight")
                await asyncio.sleep(0.05)

    def _give_turn(self) -> None:
        if self._turn:
            self._turn.close()
            self._turn = None

    def _software(self) -> str:
        return software_key(self._machine, self._assignment.spec.torch_build, self._context.env)
