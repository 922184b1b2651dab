"""What a service does between jobs: keeps its inventory fresh, and probes while it is idle."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_proto.links import ends
from muster_proto.service_pb2 import SyncResponse
from muster_proto.util import text
from muster_proto.util.files import replace_whole
from muster_proto.util.timeouts import within
from muster_worker import state_folder
from muster_worker.preflight import claims, survey
from muster_worker.preflight.probing import Prober
from muster_worker.settings import Settings

# Reading NVML starts a process, and an idle worker must stay under 1% of a core.
INVENTORY_S = 20.0
SIMULATED_INVENTORY_S = 1.0
DISK_S = 1.0
# A probe that could not tell is not repeated sooner.
PROBE_AGAIN_S = 3600.0

log = logging.getLogger("muster")


class IdleChecks:
    def __init__(
        self, settings: Settings, is_idle: Callable[[], bool], changed: Callable[[], None]
    ) -> None:
        self.machine = hw.Machine()
        self._settings, self._is_idle, self._changed = settings, is_idle, changed
        self._notices = claims.GpuClaims("quarantine")
        self._isolation = claims.GpuClaims("isolation")
        self._orders = SyncResponse()
        self._resumes_file = settings.cache / "resumes.json"
        try:
            self._resumes_done = dict(json.loads(self._resumes_file.read_text()))
        except (OSError, ValueError, TypeError):
            self._resumes_done = {}
        self._probed_at = -PROBE_AGAIN_S
        self._wanted = asyncio.Event()

    def hear(self, orders: SyncResponse) -> None:
        latest = SyncResponse(drained_gpus=orders.drained_gpus, resumes=orders.resumes)
        if latest != self._orders:
            self._orders = latest
            self._wanted.set()

    async def run(self) -> None:
        period_s = SIMULATED_INVENTORY_S if self._settings.hardware.simulated else INVENTORY_S
        while True:
            try:
                await self._probe_ahead()
            except OSError as error:
                log.error("cannot probe: %s", error)
            with contextlib.suppress(asyncio.TimeoutError):
                await within(self._wanted.wait(), period_s)
            self._wanted.clear()
            await self.refresh()

    async def watch_disk(self) -> None:
        while True:
            await asyncio.sleep(DISK_S)
            machine = hw.Machine()
            machine.CopyFrom(self.machine)
            self._publish(machine, try_writing=bool(machine.unfit))

    async def refresh(self) -> None:
        machine, self._cache = await survey.look(self._settings, os.environ, claims.GpuClaims())
        for gpu in self._newly_resumed(machine):
            self._cache.lift_quarantine(gpu.uuid)
            self._probed_at = -PROBE_AGAIN_S
        self._cache.recall(machine)
        drained = self._orders.drained_gpus
        self._notices.hold(
            gpu.uuid for gpu in machine.gpus if gpu.quarantine or gpu.index in drained
        )
        identity = self._settings.hardware.identity
        self._isolation.hold(survey.isolation_notices(identity, machine.isolation))
        if machine.shm_free_bytes > 1 << 30:
            machine.shm_free_bytes &= -(1 << 30)  # or every inventory would be news
        self._publish(machine, try_writing=True)

    def _publish(self, machine: hw.Machine, *, try_writing: bool) -> None:
        machine.ClearField("unfit")
        if fault := state_folder.fault_of(self._settings.scratch, try_writing=try_writing):
            machine.unfit = text.printable(fault)
        if machine.unfit != self.machine.unfit:
            log.warning("this node is %s", f"unfit: {fault}" if fault else "fit again")
        if machine != self.machine:
            self.machine = machine
            self._changed()

    def _newly_resumed(self, machine: hw.Machine) -> list[hw.Gpu]:
        ordered = {str(index): count for index, count in self._orders.resumes.items()}
        done = self._resumes_done
        if not ordered or ordered == done:
            return []
        self._resumes_done = ordered
        try:
            replace_whole(self._resumes_file, json.dumps(ordered))
        except OSError as error:
            log.warning("the next worker will resume the same GPUs again: %s", error)
        return [
            gpu for gpu in machine.gpus if ordered.get(str(gpu.index)) != done.get(str(gpu.index))
        ]

    async def _probe_ahead(self) -> None:
        if not self._untested() or time.monotonic() - self._probed_at < PROBE_AGAIN_S:
            return
        turn = survey.Turn(self._settings)
        if not turn.try_take():
            return
        scratch = Path(tempfile.mkdtemp(dir=self._settings.scratch))
        try:
            await self.refresh()  # with the turn, so that nobody can have come since
            machine, pairs = hw.Machine(), self._untested()
            machine.CopyFrom(self.machine)
            context = self._settings.own_context(scratch)
            await Prober(machine, self._settings.hardware, context, self._cache, log.info).probe(
                pairs
            )
        finally:
            turn.give()
            shutil.rmtree(scratch, ignore_errors=True)
        await self.refresh()
        if self._untested():
            self._probed_at = time.monotonic()

    def _untested(self) -> list[tuple[int, int]]:
        """Nothing unless the node is wholly idle."""
        if (
            self.machine.unfit
            or not self._is_idle()
            or any(gpu.holders for gpu in self.machine.gpus)
        ):
            return []
        out = {
            gpu.index
            for gpu in self.machine.gpus
            if gpu.lost or gpu.quarantine or gpu.uncorrected_errors or gpu.mig
        }
        out |= set(self._orders.drained_gpus)
        unknown = (ends(link) for link in self.machine.links if link.state == hw.LINK_STATE_UNKNOWN)
        return [pair for pair in unknown if not out & set(pair)]
