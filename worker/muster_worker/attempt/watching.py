"""Looking after a launched attempt until its processes have gone."""

import asyncio
import contextlib
import logging
import time

from muster_proto.watch_pb2 import RankObservation
from muster_worker.attempt import gpu_share
from muster_worker.attempt.profiling import Profiler
from muster_worker.attempt.state import Attempt
from muster_worker.attempt.workspaces import Workspace
from muster_worker.hardware import Hardware
from muster_worker.observe import recording
from muster_worker.observe.idleness import Idleness
from muster_worker.observe.measures import MeasuresReader
from muster_worker.observe.ranks import SILENT_S, RankObserver
from muster_worker.shim_client import Supervised

SAMPLE_S = 0.25
# While no rank waits, the coordinator needs to hear only that all is well.
CALM_REPORT_S = 1.0
LONGEST_MEASURES_GAP_S = 30.0
SAVE_USE_S = 10.0
MAX_STATUS_BYTES = 2 << 20

log = logging.getLogger("muster")


class Watcher:
    """Fills in the attempt's status, and follows its latest orders."""

    def __init__(
        self, shim: Supervised, attempt: Attempt, workspace: Workspace, profiler: Profiler
    ) -> None:
        self._profiler = profiler
        self._shim, self._attempt, self._status = shim, attempt, attempt.status
        self._workspace, self._record_in = workspace, workspace.recording
        self._observer = RankObserver(shim.work, shim.pid, alone=attempt.assignment.nodes <= 1)
        self._reported_at = 0.0
        self._measures = MeasuresReader(shim.work)
        self._idleness = Idleness(len(attempt.assignment.launch.placement.gpus), attempt.status)
        self._saved_read_s = attempt.status.gpus_read_s
        self._began = self._measures_due = time.monotonic()

    async def watch(self, hardware: Hardware) -> None:
        gpus = list(self._attempt.assignment.launch.placement.gpus)
        tasks = [asyncio.create_task(self._follow_health(hardware, gpus))]
        if self._attempt.assignment.launch.share_bytes:
            measuring = gpu_share.follow(hardware, gpus[0], self._shim.pid, self._status)
            tasks.append(asyncio.create_task(measuring))
        try:
            await self._until_gone()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _until_gone(self) -> None:
        shim, status, observer = self._shim, self._status, self._observer
        stop, due = b"", 0.0
        while shim.end is None:
            observer.note(await shim.events(max(due - time.monotonic(), 0)))
            assignment = self._attempt.assignment
            shim.pass_signals(assignment.signals)
            await self._profiler.follow_order()
            if assignment.stack_requests > status.stack_requests:
                self._report(await observer.sample_with_stacks())
                status.stack_requests = assignment.stack_requests
            if assignment.HasField("stop") and stop != assignment.stop.SerializeToString():
                if not stop:
                    self._report(await observer.dump_before_kill(assignment.stop.dump_ranks))
                    status.dumped, status.exit.stopped = True, not observer.is_stopping
                stop = assignment.stop.SerializeToString()
                shim.stop(assignment.stop.signal, assignment.stop.grace_s)
            if time.monotonic() >= due and shim.end is None:
                due = time.monotonic() + SAMPLE_S
                ranks = observer.sample()
                if any(map(_is_troubled, ranks)):
                    self._workspace.expect_restart()
                if any(map(_may_be_stalled, ranks)) or due - self._reported_at > CALM_REPORT_S:
                    self._offer_measures()
                    self._report(ranks, routine=not status.HasField("measures"))
                    self._record(ranks)
        ranks, end = observer.conclude(shim.end)
        self._measures.refresh(observer.reporters)
        status.measures.CopyFrom(self._measures.measures())
        self._report(ranks)
        status.exit.MergeFrom(end)

    def _record(self, ranks: list[RankObservation]) -> None:
        try:
            if self._record_in and not self._observer.is_stopping:
                recording.append(self._record_in, time.monotonic(), ranks)
        except OSError as error:
            log.warning("the watch is no longer recorded: %s", error)
            self._record_in = None

    def _offer_measures(self) -> None:
        """They are large, so few reports carry them. The next makes up for one that is lost."""
        self._status.ClearField("measures")
        now = time.monotonic()
        if now >= self._measures_due and self._measures.refresh(self._observer.reporters):
            self._measures_due = now + min((now - self._began) / 8, LONGEST_MEASURES_GAP_S)
            self._status.measures.CopyFrom(self._measures.measures())

    def _report(self, ranks: list[RankObservation], *, routine: bool = False) -> None:
        self._status.ClearField("ranks")
        room = MAX_STATUS_BYTES
        for rank in ranks:
            # A job must not make its node's report too large to be heard.
            if rank.ByteSize() > room // 2:
                for name in ("heartbeat", "dumps", "output_tail"):
                    rank.ClearField(name)
            room -= rank.ByteSize()
            if room > 0:
                self._status.ranks.append(rank)
        self._status.sample += 1
        self._reported_at = time.monotonic()
        self._idleness.report(self._status, self._reported_at)
        if self._status.gpus_read_s >= self._saved_read_s + SAVE_USE_S:
            self._saved_read_s = self._status.gpus_read_s
            self._workspace.save_use(self._status)
        (self._attempt.sampled if routine else self._attempt.changed)()

    async def _follow_health(self, hardware: Hardware, indices: list[int]) -> None:
        if indices:
            async with contextlib.aclosing(hardware.health(indices)) as updates:
                async for gpus in updates:
                    self._status.ClearField("gpus")
                    self._status.gpus.extend(gpus)
                    self._idleness.note(gpus, time.monotonic())
                    self._measures.note_gpus(gpus, time.monotonic() - self._began)


def _may_be_stalled(rank: RankObservation) -> bool:
    beat = rank.heartbeat
    return bool(beat.HasField("call") or beat.collectives or rank.silent_s >= SILENT_S)


def _is_troubled(rank: RankObservation) -> bool:
    beat = rank.heartbeat
    return beat.HasField("failure") or any(entry.pending for entry in beat.collectives)
