"""Carrying out one attempt's orders on this node."""

import asyncio
import dataclasses
import os
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.node_pb2 import Assignment, AttemptStatus, LaunchRecord, Placement
from muster_proto.specs import environment_of
from muster_proto.util import text
from muster_worker import accounts
from muster_worker.attempt import launch_records, launching, log_upload, order_checks, reconcile
from muster_worker.attempt.owners import Software, as_owner
from muster_worker.attempt.watching import Watcher
from muster_worker.preflight import claims, network, survey
from muster_worker.preflight.cache import digest, software_key
from muster_worker.preflight.probing import Prober
from muster_worker.preflight.rehearsing import rehearse
from muster_worker.programs import nccl_conf
from muster_worker.settings import Settings
from muster_worker.shim_client import Context, Supervised

# For the other ranks, once one has failed.
FAILURE_GRACE_S = 2.0
# The driver can take long to tear down a large context.
KILL_PATIENCE_S = 30.0


class AttemptRunner:
    def __init__(
        self,
        assignment: Assignment,
        settings: Settings,
        gpu_claims: claims.GpuClaims,
        changed: Callable[[], None],
        push: log_upload.Push,
    ) -> None:
        self.status = AttemptStatus(attempt_id=assignment.attempt_id)
        self._assignment, self._settings = assignment, settings
        self._claims, self._changed, self._push = gpu_claims, changed, push
        self._ordered = asyncio.Event()
        self._turn = survey.Turn(settings)
        self._folder: Path | None = None
        self._context: Context | None = None
        self._shim: Supervised | None = None
        self._port: tuple[int, socket.socket] | None = None
        self._listener: asyncio.Server | None = None
        self._adopted: LaunchRecord | None = None
        self._launched = False
        self._machine = hw.Machine()
        self._task = asyncio.create_task(self._run())

    def adopt(self, folder: Path, record: LaunchRecord) -> None:
        """Go on with what an earlier worker launched. Call it before the loop runs again."""
        self._folder, self._adopted, self._launched = folder, record, True

    def assign(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._ordered.set()
        if self._shim:
            self._shim.wake()

    def suspend(self, suspended: bool) -> None:
        if self._shim:
            self._shim.suspend(suspended)

    @property
    def is_stopping(self) -> bool:
        return self._assignment.HasField("stop")

    async def wind_down(self, grace_s: float) -> None:
        """Stop the ranks with no order, and give them time to save."""
        if self._shim and self._launched:
            if not self.is_stopping:
                self._shim.stop(signal.SIGTERM, grace_s)
            while self._shim.end is None and not self.status.done:
                await asyncio.sleep(0.02)

    async def close(self, *, leave_running: bool = False) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self._turn.give()
        self._stop_listening()
        if self._launched and leave_running:
            return
        if self._shim:
            await self._shim.close()
        if self._port:
            self._port[1].close()
        if self._folder and self._settings.is_service:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _run(self) -> None:
        while True:
            self._ordered.clear()
            assignment = self._assignment
            if assignment.step <= self.status.step:
                if assignment.HasField("hold") and self._turn.is_held:
                    self._claims.hold(gpu.uuid for gpu in self._gpus_of(assignment.hold))
                    self._turn.give()
                await self._ordered.wait()
                continue
            self.status = AttemptStatus(attempt_id=assignment.attempt_id, step=assignment.step)
            try:
                if self._adopted:
                    await self._resume(self._adopted)
                elif not self._context and (answer := reconcile.answer_without_memory(assignment)):
                    self.status = answer
                else:
                    await self._carry_out(assignment)
            except accounts.NotAllowed as refusal:
                self.status.unfit = text.printable(str(refusal))
            except Exception as error:  # the job must end with a reason, not wait for ever
                kind = "" if isinstance(error, OSError) else f"{type(error).__name__}: "
                self.status.error = text.printable(f"the worker could not go on: {kind}{error}")
            self.status.done = True
            self._changed()

    async def _carry_out(self, assignment: Assignment) -> None:
        actions = {
            "survey": self._survey,
            "probe": self._probe,
            "reach": self._reach,
            "rehearse": self._rehearse,
            "launch": self._launch,
        }
        order_checks.check_gpus(assignment, self._machine)
        await actions[assignment.WhichOneof("order") or ""]()

    @property
    def _as_job(self) -> Context:
        assert self._context, "the survey comes first"
        return self._context

    def _say(self, activity: str) -> None:
        if activity != self.status.activity:
            self.status.activity = activity
            self._changed()

    async def _survey(self) -> None:
        assignment, service = self._assignment, self._settings.is_service
        spec, order = assignment.spec, assignment.survey
        if not self._context:
            await self._set_up()
        if spec.purpose == job_pb2.PURPOSE_RUN:
            self._stand_by()
        if order.delay_s:
            self._turn.give()
            await asyncio.sleep(order.delay_s)
        cpu_only = spec.gpus.kind == job_pb2.GpuRequest.KIND_COUNT and not spec.gpus.max
        if not cpu_only and not (spec.purpose == job_pb2.PURPOSE_DOCTOR and spec.skip_preflight):
            await self._turn.take(self._say)
        bounds = os.environ if service else self._as_job.env
        machine, cache = await survey.look(
            self._settings, bounds, self._claims, patient=not cpu_only
        )
        if order.forget_good or spec.retest:
            cache.forget(faults_too=spec.retest)
        if quarantine := {
            g.uuid: order.quarantine[g.uuid] for g in machine.gpus if g.uuid in order.quarantine
        }:
            with cache.edit() as memory:
                memory.quarantine.update(quarantine)
        cache.recall(machine)
        if not service:
            survey.honour_service(machine)
        self._machine, self._cache = machine, cache
        conf, torch = self._installed
        # Reports show the machine, so it gets no more of the files than the plan needs.
        for name in conf.keys() & order_checks.PLAN_VARIABLES.keys():
            machine.nccl_conf[name] = text.printable(conf[name])
        self._software = software_key(
            machine, {**conf, **self._as_job.env}, spec.torch_build, assignment.owner, torch
        )
        if assignment.nodes > 1:
            self._stop_listening()
            self._listener, contact = await network.listen(self._settings.name, self._as_job.env)
            contact.software = digest(self._software, machine.driver)
            self.status.contact.CopyFrom(contact)
        self.status.machine.CopyFrom(machine)
        self.status.rehearsals.extend(cache.rehearsals(self._software))

    async def _set_up(self) -> None:
        spec, settings = self._assignment.spec, self._settings
        context = Context(
            spec.python, os.fsdecode(spec.workdir), environment_of(spec), settings.scratch
        )
        if not settings.is_service:
            conf = nccl_conf.read(context.env, os.fsdecode(spec.workdir), spec.torch_build)
            self._context, self._installed = context, Software(conf)
            return
        self._folder = Path(tempfile.mkdtemp(dir=settings.scratch))
        self._folder.chmod(0o711)
        context = dataclasses.replace(context, scratch=self._folder)
        self._context, self._installed = await as_owner(
            self._assignment, context, allow_root=settings.allow_root
        )

    async def _probe(self) -> None:
        service = self._settings.is_service
        context = self._settings.own_context(self._as_job.scratch) if service else self._as_job
        prober = Prober(self._machine, self._settings.hardware, context, self._cache, self._say)
        await prober.probe([(pair.a, pair.b) for pair in self._assignment.probe.pairs])
        self.status.machine.CopyFrom(self._machine)

    async def _reach(self) -> None:
        order = self._assignment.reach
        if self._claim(order.placement):
            self._turn.give()
            self.status.free_port = self._take_port()
            self.status.rehearsals.extend(self._cache.rehearsals(f"across {order.cache_key}"))
            self.status.reached.extend(await network.reach(order.peers))

    async def _rehearse(self) -> None:
        order = self._assignment.rehearse
        if not self._claim(order.placement):
            return
        rehearsal = asyncio.create_task(
            rehearse(self._machine, order, self._settings.hardware, self._as_job)
        )
        try:
            while not rehearsal.done() and not self._assignment.HasField("stop"):
                await asyncio.wait([rehearsal], timeout=0.1)
            await asyncio.wait([rehearsal], timeout=self._assignment.stop.grace_s)
        finally:
            rehearsal.cancel()
            await asyncio.wait([rehearsal])
        if rehearsal.cancelled():
            self.status.rehearsals.add(outcome=hw.REHEARSAL_OUTCOME_INTERRUPTED)
            return
        result = rehearsal.result()
        if result.outcome != hw.REHEARSAL_OUTCOME_NOT_STARTED and not order.rendezvous.nodes:
            self._cache.remember_rehearsal(self._software, result)
        elif result.outcome == hw.REHEARSAL_OUTCOME_PASSED and order.cache_key:
            self._cache.remember_rehearsal(f"across {order.cache_key}", result)
        self.status.rehearsals.append(result)

    async def _launch(self) -> None:
        assignment = self._assignment
        order = assignment.launch
        if not order.dry_run and not self._claim(order.placement):
            return
        self._turn.give()
        self._stop_listening()
        port = order.rendezvous.port or self._take_port()
        if assignment.spec.command:
            shown = launching.shown_command(assignment.spec, launching.arguments(assignment, port))
            self.status.command.extend(map(text.printable, shown))
        if order.dry_run:
            return
        shim, held = (
            self._stand_by(),
            self._claims.fds() + ([self._port[1].fileno()] if self._port else []),
        )
        launch = launching.launch_order(assignment, port, shim.work)
        if self._settings.is_service:
            with network.beacon() as beacon:
                self.status.beacon_port = beacon.getsockname()[1]
                launch_records.write(
                    self._as_job.scratch, assignment, self.status, shim.folder.name
                )
                launch["beacon"] = True
                shim.order(launch, [*held, beacon.fileno()])
        else:
            shim.order(launch, held)
        self._launched = True
        await self._watch(shim)

    async def _resume(self, record: LaunchRecord) -> None:
        assert self._folder, "an adopted attempt has its folder"
        self.status.MergeFrom(record.status)
        self._shim = Supervised(self._folder / record.shim)
        await self._watch(self._shim)

    async def _watch(self, shim: Supervised) -> None:
        self._changed()
        watcher = Watcher(
            shim, self.status, lambda: self._assignment, self._changed, self._settings.recording
        )
        if not self._settings.ships_logs:
            await watcher.watch(self._settings.hardware)
            return
        ended = asyncio.Event()
        logs = asyncio.create_task(log_upload.ship(shim.logs, self._assignment, self._push, ended))
        try:
            await watcher.watch(self._settings.hardware)
            ended.set()
            await logs
        finally:
            logs.cancel()

    def _stand_by(self) -> Supervised:
        """torchrun's import, which takes seconds, runs while preflight does."""
        spec, service = self._assignment.spec, self._settings.is_service
        self._shim = self._shim or Supervised.start(
            "command" if spec.launcher == job_pb2.LAUNCHER_EXEC else "launcher",
            self._as_job,
            logs=self._settings.logs,
            attempt=self._assignment.attempt_number,
            echo=not service,
            detached=service,
            scheduled=self._settings.allotment is not None,
            grace_s=spec.shutdown_timeout_s
            if spec.HasField("shutdown_timeout_s")
            else FAILURE_GRACE_S,
            patience_s=KILL_PATIENCE_S,
        )
        return self._shim

    def _gpus_of(self, placement: Placement) -> list[hw.Gpu]:
        return [gpu for gpu in self._machine.gpus if gpu.index in placement.gpus]

    def _claim(self, placement: Placement) -> bool:
        gpus = self._gpus_of(placement)
        taken = self._claims.hold(gpu.uuid for gpu in gpus)
        # A GPU that was busy in the survey is shared by choice.
        self.status.claim_lost = any(gpu.uuid in taken and not gpu.holders for gpu in gpus)
        return not self.status.claim_lost

    def _take_port(self) -> int:
        self._port = self._port or claims.take_port(self._assignment.spec.preferred_port)
        return self._port[0]

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
