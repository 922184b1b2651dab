"""Carrying out an attempt's orders for a profile."""

import asyncio
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from muster_proto import watch_pb2
from muster_proto.profile_pb2 import ProfileOrder, RankRecording
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import PushProfileRequest, PushProfileResponse
from muster_worker.attempt.state import Attempt
from muster_worker.observe.profiles import ProfileFiles

Push = Callable[[PushProfileRequest], Awaitable[PushProfileResponse]]

POLL_S = 0.05
# A rank answers the bell at once, unless it is stopped or a native call holds its GIL.
BEGIN_S = 8.0
CLOCK_READINGS = 3
# For the last recordings of a job that has ended.
FINISH_S = 10.0

_SILENT = "no answer, as when stopped or in a native call that holds the GIL"


class Profiler:
    def __init__(self, work: Path, attempt: Attempt, push: Push) -> None:
        self._work, self._attempt, self._push = work, attempt, push
        self._order_id = ""
        self._task: asyncio.Task[None] | None = None

    async def follow_order(self) -> None:
        order = self._attempt.assignment.profile
        if order.id != self._order_id:
            self._order_id = order.id
            await self.close()
            if re.fullmatch(r"[0-9a-f]{1,32}", order.id):  # it names files
                self._task = asyncio.create_task(self._take(order))

    async def finish(self) -> None:
        if self._task:
            await asyncio.wait([self._task], timeout=FINISH_S)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None

    async def _take(self, order: ProfileOrder) -> None:
        files = ProfileFiles(self._work, order)

        async def send(recording: RankRecording | None = None, last: bool = False) -> int:
            job_id = self._attempt.assignment.job_id
            request = PushProfileRequest(
                job_id=job_id, profile_id=order.id, recording=recording, last=last
            )
            return (await self._push(request)).now_us

        with contextlib.ExitStack() as stack, contextlib.suppress(grpc.aio.AioRpcError):
            stack.callback(files.clear)
            with contextlib.suppress(OSError):  # no rank has made the bell, so none will answer
                stack.enter_context(files.ringing())
            offset_us = await _clock_offset_us(send)
            for rank, (pid, problem) in sorted((await self._answers(files)).items()):
                recording = RankRecording(declined=problem)
                if not problem:
                    recording = await asyncio.to_thread(files.read, pid)
                recording.rank, recording.clock_offset_us = rank, offset_us
                await send(recording)
            await send(last=True)

    async def _answers(self, files: ProfileFiles) -> dict[int, tuple[int, str]]:
        """Each rank's pid, and why it has no recording if it has none."""
        began = time.monotonic()
        while True:
            await asyncio.sleep(POLL_S)
            answers, ranks = {}, self._attempt.status.ranks
            for rank in ranks:
                if files.has_answered(rank.pid):
                    answers[rank.rank] = rank.pid, ""
                elif rank.state == watch_pb2.PROCESS_STATE_EXITED:
                    answers[rank.rank] = rank.pid, "exited already"
                elif not files.has_begun(rank.pid) and time.monotonic() - began > BEGIN_S:
                    watched = rank.HasField("heartbeat")
                    answers[rank.rank] = rank.pid, _SILENT if watched else "not watched"
                elif rank.silent_s > 4 * BEGIN_S:
                    answers[rank.rank] = rank.pid, _SILENT
            if len(answers) == len(ranks) and (ranks or time.monotonic() - began > BEGIN_S):
                return answers


async def _clock_offset_us(ask: Callable[[], Awaitable[int]]) -> int:
    """From the quickest of a few round trips, half of which bounds its error."""
    readings = []
    for _ in range(CLOCK_READINGS):
        before = time.time_ns() // 1000
        theirs = await ask()
        after = time.time_ns() // 1000
        readings.append((after - before, theirs - (before + after) // 2))
    return min(readings)[1]
