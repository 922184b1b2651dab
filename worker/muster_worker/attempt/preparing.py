"""An attempt's orders before its launch: survey, probe, reach and rehearse."""

import asyncio
import functools

from muster_proto import hardware_pb2 as hw
from muster_proto import job_pb2
from muster_proto.node_pb2 import Placement, RehearseOrder
from muster_proto.util import text
from muster_worker.attempt import order_checks, reconcile
from muster_worker.attempt.reservation import Reservation
from muster_worker.attempt.state import Attempt
from muster_worker.attempt.workspaces import Workspace
from muster_worker.preflight import network, survey
from muster_worker.preflight.cache import digest, software_key
from muster_worker.preflight.probing import Prober
from muster_worker.preflight.rehearsing import rehearse
from muster_worker.settings import Settings
from muster_worker.shim_process import Standby, short_lived


class Preparation:
    """Each method puts its answer in the attempt's status. The survey comes first."""

    def __init__(
        self, attempt: Attempt, settings: Settings, workspace: Workspace, held: Reservation
    ) -> None:
        self.machine = hw.Machine()
        self._attempt, self._settings = attempt, settings
        self._workspace, self._held = workspace, held
        self._listener: asyncio.Server | None = None
        self._rehearsal = Standby()

    async def survey(self) -> None:
        assignment, status = self._attempt.assignment, self._attempt.status
        spec, order, env = assignment.spec, assignment.survey, self._workspace.job.env
        if order.delay_s:
            self._held.turn.give()
            await asyncio.sleep(order.delay_s)
        cpu_only = spec.gpus.kind == job_pb2.GpuRequest.KIND_COUNT and not spec.gpus.max
        if not cpu_only and not (spec.purpose == job_pb2.PURPOSE_DOCTOR and spec.skip_preflight):
            await self._held.turn.take(self._attempt.say)
        machine, cache = await survey.look(
            self._settings, self._workspace.probing.env, self._held.gpus, patient=not cpu_only
        )
        if order.forget_good or spec.retest:
            cache.forget(faults_too=spec.retest)
        if quarantine := {
            g.uuid: order.quarantine[g.uuid] for g in machine.gpus if g.uuid in order.quarantine
        }:
            with cache.edit() as memory:
                memory.quarantine.update(quarantine)
        cache.recall(machine)
        self._workspace.mark_drained(machine)
        self.machine, self._cache = machine, cache
        conf, torch, _ = self._workspace.software
        # Reports show the machine, so it gets no more of the files than the plan needs.
        for name in conf.keys() & order_checks.PLAN_VARIABLES.keys():
            machine.nccl_conf[name] = text.printable(conf[name])
        self._software = software_key(
            machine, {**conf, **env}, spec.torch_build, assignment.owner, torch
        )
        if assignment.nodes > 1:
            self._stop_listening()
            self._listener, contact = await network.listen(self._settings.name, env)
            contact.software = digest(self._software, machine.driver)
            status.contact.CopyFrom(contact)
        status.machine.CopyFrom(machine)
        status.code.CopyFrom(self._workspace.code)
        status.rehearsals.extend(cache.rehearsals(self._software))

    async def probe(self) -> None:
        attempt, context = self._attempt, self._workspace.probing
        if self._workspace.may_stand_by(attempt.assignment.spec):
            # New pairs mean a new rehearsal, which can import torch meanwhile.
            self._rehearsal.start(short_lived("rehearsal", self._workspace.job))
        prober = Prober(self.machine, self._settings.hardware, context, self._cache, attempt.say)
        await prober.probe([(pair.a, pair.b) for pair in attempt.assignment.probe.pairs])
        attempt.status.machine.CopyFrom(self.machine)

    async def reach(self) -> None:
        assignment, status = self._attempt.assignment, self._attempt.status
        if self.claim(assignment.reach.placement):
            self._held.turn.give()
            status.free_port = self._held.take_port(assignment.spec.preferred_port)
            status.rehearsals.extend(self._cache.rehearsals(f"across {assignment.reach.cache_key}"))
            status.reached.extend(await network.reach(assignment.reach.peers))

    async def rehearse(self) -> None:
        attempt, order = self._attempt, self._attempt.assignment.rehearse
        if not self.claim(order.placement):
            return
        if reconcile.is_last_choice(attempt.assignment):
            self._held.turn.give()
        rehearsal = asyncio.create_task(self._rehearse(order))
        try:
            while not rehearsal.done() and not attempt.assignment.HasField("stop"):
                await asyncio.wait([rehearsal], timeout=0.1)
            await asyncio.wait([rehearsal], timeout=attempt.assignment.stop.grace_s)
        finally:
            rehearsal.cancel()
            await asyncio.wait([rehearsal])
        if rehearsal.cancelled():
            attempt.status.rehearsals.add(outcome=hw.REHEARSAL_OUTCOME_INTERRUPTED)
            return
        result = rehearsal.result()
        if result.outcome != hw.REHEARSAL_OUTCOME_NOT_STARTED and not order.rendezvous.nodes:
            self._cache.remember_rehearsal(self._software, result)
        elif result.outcome == hw.REHEARSAL_OUTCOME_PASSED and order.cache_key:
            self._cache.remember_rehearsal(f"across {order.cache_key}", result)
        attempt.status.rehearsals.append(result)

    async def _rehearse(self, order: RehearseOrder) -> hw.Rehearsal:
        context = self._workspace.confined_to(order.placement.gpus)
        start = functools.partial(self._rehearsal.take, short_lived("rehearsal", context))
        run = functools.partial(rehearse, self.machine, order, self._settings.hardware, start)
        return await self._settings.rehearsals.run(order, context, run)

    def claim(self, placement: Placement) -> bool:
        self._attempt.status.claim_lost = not self._held.claim(self.machine, placement)
        return not self._attempt.status.claim_lost

    def finish(self) -> None:
        self._held.turn.give()
        self._stop_listening()
        self._rehearsal.discard()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
