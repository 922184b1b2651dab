"""Carrying out one attempt's orders on this node, each at most once."""

import asyncio
import logging
import signal
from pathlib import Path

from muster_proto import job_pb2
from muster_proto.node_pb2 import Assignment, AttemptStatus, LaunchRecord
from muster_proto.util import text
from muster_worker import accounts
from muster_worker.attempt import launching, log_upload, order_checks, profiling, reconcile
from muster_worker.attempt.preparing import Preparation
from muster_worker.attempt.reservation import Reservation
from muster_worker.attempt.shells import Shells
from muster_worker.attempt.state import Attempt
from muster_worker.attempt.watching import Watcher
from muster_worker.attempt.workspaces import Workspace
from muster_worker.preflight import claims, survey
from muster_worker.settings import Settings
from muster_worker.shim_client import Supervised

log = logging.getLogger("muster")


class AttemptRunner:
    def __init__(
        self,
        attempt: Attempt,
        settings: Settings,
        workspace: Workspace,
        gpu_claims: claims.GpuClaims,
        push: log_upload.Push,
        shells: Shells,
        push_profile: profiling.Push,
    ) -> None:
        self._push_profile = push_profile
        self.attempt, self.has_launched, self._shells = attempt, False, shells
        self._settings, self._workspace, self._push = settings, workspace, push
        self._held = Reservation(survey.Turn(settings), gpu_claims)
        self._preparation = Preparation(attempt, settings, workspace, self._held)
        self._ordered = asyncio.Event()
        self._shim: Supervised | None = None
        self._adopted: tuple[Path, LaunchRecord] | None = None
        self._is_set_up = self._was_unfit = False
        self._task = asyncio.create_task(self._run())

    def adopt(self, folder: Path, record: LaunchRecord) -> None:
        """Go on with what an earlier worker launched. Call it before the loop runs again."""
        self._adopted, self.has_launched = (folder, record), True

    def assign(self, assignment: Assignment) -> None:
        self.attempt.assignment = assignment
        self._ordered.set()
        if self._shim:
            self._shim.wake()

    def suspend(self, suspended: bool) -> None:
        if self._shim:
            self._shim.suspend(suspended)

    @property
    def is_stopping(self) -> bool:
        return self.attempt.assignment.HasField("stop")

    async def wind_down(self, grace_s: float) -> None:
        """Stop the ranks with no order, and give them time to save."""
        if self._shim and self.has_launched:
            if not self.is_stopping:
                self._shim.stop(signal.SIGTERM, grace_s)
            while self._shim.end is None and not self.attempt.status.done:
                await asyncio.sleep(0.02)

    async def let_go(self) -> None:
        """Take no more orders, and leave the processes as they are."""
        self._task.cancel()
        await asyncio.wait([self._task])
        self._preparation.finish()

    async def close(self) -> None:
        await self.let_go()
        if self._shim:
            await self._shim.close()
        self._held.give_port()
        await self._workspace.remove()

    async def _run(self) -> None:
        attempt = self.attempt
        while True:
            self._ordered.clear()
            assignment = attempt.assignment
            if assignment.step <= attempt.status.step:
                if assignment.HasField("hold") and self._held.turn.is_held:
                    self._held.claim(self._preparation.machine, assignment.hold)
                    self._held.turn.give()
                await self._ordered.wait()
                continue
            attempt.status = AttemptStatus(attempt_id=assignment.attempt_id, step=assignment.step)
            try:
                if not self._is_unfit():
                    await self._carry_out(assignment)
            except accounts.NotAllowed as refusal:
                attempt.status.unfit = text.printable(str(refusal))
            except Exception as error:  # the job must end with a reason, not wait for ever
                kind = "" if isinstance(error, OSError) else f"{type(error).__name__}: "
                attempt.status.error = text.printable(f"the worker could not go on: {kind}{error}")
            if (
                self._is_unfit()
            ):  # whatever went wrong meanwhile says nothing of the job or the GPUs
                attempt.status = AttemptStatus(
                    attempt_id=assignment.attempt_id, step=assignment.step, claim_lost=True
                )
            attempt.status.done = True
            attempt.changed()

    def _is_unfit(self) -> bool:
        """An attempt that has once met a full disk stays given up. A launched one goes on."""
        self._was_unfit = self._was_unfit or not (self.has_launched or self._workspace.has_room())
        return self._was_unfit

    async def _carry_out(self, assignment: Assignment) -> None:
        if self._adopted:
            folder, record = self._adopted
            self.attempt.status.MergeFrom(record.status)
            self._shim = Supervised(folder / record.shim)
            await self._watch(self._shim)
        elif not self._is_set_up and (answer := reconcile.answer_without_memory(assignment)):
            self.attempt.status = answer
        else:
            actions = {
                "survey": self._survey,
                "probe": self._preparation.probe,
                "reach": self._preparation.reach,
                "rehearse": self._preparation.rehearse,
                "launch": self._launch,
            }
            order_checks.check_gpus(assignment, self._preparation.machine)
            await actions[assignment.WhichOneof("order") or ""]()

    async def _survey(self) -> None:
        if not self._is_set_up:
            assignment = self.attempt.assignment
            spec = assignment.spec
            await self._workspace.set_up(assignment)
            async with self._settings.starts.turn():
                if spec.purpose == job_pb2.PURPOSE_RUN and self._workspace.may_stand_by(spec):
                    self._stand_by()
                await self._workspace.check(assignment, self._shim)
            self._is_set_up = True
        await self._preparation.survey()

    def _stand_by(self) -> Supervised:
        """torchrun's import, which takes seconds, runs while preflight does."""
        self._shim = self._shim or self._workspace.start_shim(self.attempt.assignment)
        return self._shim

    async def _launch(self) -> None:
        assignment = self._workspace.as_run_here(self.attempt.assignment)
        spec, order = assignment.spec, assignment.launch
        if not order.dry_run and not self._preparation.claim(order.placement):
            return
        self._preparation.finish()
        port = order.rendezvous.port or self._held.take_port(spec.preferred_port)
        if spec.command:
            shown = launching.shown_command(spec, launching.arguments(assignment, port))
            self.attempt.status.command.extend(map(text.printable, shown))
        if order.dry_run:
            return
        self._workspace.confine(self.attempt)
        shim = self._stand_by()
        if spec.shell:
            await self._launch_shell(shim)
            return
        launch = launching.launch_order(assignment, port, shim.work)
        self._workspace.launch(self.attempt, shim, launch, self._held.fds())
        self.has_launched = True
        await self._watch(shim)

    async def _launch_shell(self, shim: Supervised) -> None:
        job_id, account = self.attempt.assignment.job_id, self._workspace.job.account
        terminal = await self._shells.answer(job_id, account)
        self._shells.relay(terminal, shim)  # which begins once this task waits
        try:
            fds = [*terminal.streams, *self._held.fds()]
            self._workspace.launch(self.attempt, shim, terminal.order, fds)
            self.has_launched = True
            await self._watch(shim)
        finally:
            terminal.tell_of_end(shim)

    async def _watch(self, shim: Supervised) -> None:
        self.attempt.changed()
        assignment = self.attempt.assignment
        name = f"job {assignment.job_id}: attempt {assignment.attempt_number}"
        log.info("%s %s", name, "adopted" if self._adopted else "started")
        upload = log_upload.Upload(shim.folder, self.attempt, self._push)
        profiler = profiling.Profiler(shim.work, self.attempt, self._push_profile)
        try:
            watcher = Watcher(shim, self.attempt, self._workspace, profiler)
            await watcher.watch(self._settings.hardware)
            await profiler.finish()
            end = self.attempt.status.exit
            log.info("%s ended: %s", name, end.error or f"exit code {end.code}")
            end.lost_output.extend(await upload.finish())
        finally:
            upload.task.cancel()
            await profiler.close()
