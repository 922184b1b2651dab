"""One node's part in a job on several: its worker takes node 0's orders until the job ends."""

import asyncio
import contextlib
import dataclasses
import signal
from collections.abc import Coroutine
from typing import Any

from muster.console.output import say
from muster.errors import Denied, Unreachable
from muster.runtime.foreground import Foreground
from muster.runtime.multinode.joining import Admission
from muster_proto import specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.rpc import meeting, tokens
from muster_proto.rpc.channels import grpc
from muster_proto.service_pb2 import Ending
from muster_proto.util import text
from muster_proto.util.timeouts import within
from muster_worker.attempt.order_checks import NotAPlan
from muster_worker.service.modes import MemberWorker
from muster_worker.settings import Settings

# For ranks whose peers have gone, and that are therefore blocked or failing.
ORPHAN_GRACE_S = 2.0
LEAVING_GRACE_S = 30.0
# A signal for the whole job reaches node 0 within this time.
WHOLE_JOB_S = 1.0
PING_S = 2.0


class Member:
    def __init__(
        self, admission: Admission, settings: Settings, spec: JobSpec, *, may_leave: bool
    ) -> None:
        """With `may_leave`, SIGTERM for this node alone takes it out of the job, which restarts."""
        self._admission, self._may_leave = admission, may_leave
        self._worker = MemberWorker(
            dataclasses.replace(settings, name=admission.response.node), spec
        )
        self._spec = spec
        self._left = asyncio.Event()
        self._signal = 0

    async def take_part(self, foreground: Foreground) -> Ending:
        """Leaves nothing running. Raises MusterError if node 0 is lost."""
        foreground.suspend = self._worker.suspend
        foreground.send_to(self._hear_signal)
        grace_s = ORPHAN_GRACE_S
        try:
            async with self._admission.channel() as channel:
                result = await _first_of(
                    self._worker.serve(channel), self._hold_on(), self._left.wait()
                )
        except NotAPlan as error:
            raise Denied(str(error)) from None
        except grpc.aio.AioRpcError as error:
            broke = error.code() == grpc.StatusCode.UNKNOWN
            result = f"its coordinator failed ({error.details()})" if broke else None
        finally:
            if self._left.is_set():
                given = self._spec.HasField("shutdown_timeout_s")
                grace_s = self._spec.shutdown_timeout_s if given else LEAVING_GRACE_S
            await self._worker.wind_down(grace_s)
            await self._worker.close()
        if isinstance(result, Ending):
            return result
        if self._signal:
            return Ending(exit_code=128 + self._signal, message="this node has left the job")
        why = result or "its `muster run` has gone"
        raise Unreachable(
            f"node 0 at {self._admission.target} was lost: {why}; this node's ranks are stopped"
        )

    def _hear_signal(self, number: int) -> None:
        if number in specs.ENDING_SIGNALS:
            self._signal = self._signal or number
        if number == signal.SIGTERM and self._may_leave:
            asyncio.get_running_loop().call_later(WHOLE_JOB_S, self._leave)
        else:
            self._worker.tell_of_signal(number)

    def _leave(self) -> None:
        if not self._worker.is_stopping:
            self._left.set()

    async def _hold_on(self) -> str:
        host, port = (
            tokens.split_address(self._admission.target)[0],
            self._admission.response.lifeline_port,
        )
        try:
            reader, writer = await within(asyncio.open_connection(host, port), 10)
        except (OSError, OverflowError, asyncio.TimeoutError):
            say(f"port {port} of node 0 is closed, so a cut network would go unnoticed here")
            return await asyncio.Future[str]()
        writer.write(meeting.tag(self._admission.response.secret))
        answered = asyncio.Event()

        async def hold() -> str:
            if await meeting.hold_lifeline(reader, writer, answered.set):
                await asyncio.sleep(1)  # its last message may still be on its way
                return ""
            return f"it has not answered for {meeting.LOST_AFTER_S} s"

        return str(await _first_of(hold(), self._until_wedged(writer, answered)))

    async def _until_wedged(self, lifeline: asyncio.StreamWriter, answered: asyncio.Event) -> str:
        """Time is counted in steps, so that a suspension of this node too does not count."""
        limit_s = max(specs.wedged_timeout_s(self._spec), meeting.LOST_AFTER_S)
        silent_s, progress = 0.0, self._worker.progress
        answered.set()
        while silent_s < limit_s:
            if answered.is_set():
                answered.clear()
                lifeline.write(meeting.PING)
            await asyncio.sleep(PING_S)
            alive = answered.is_set() or progress != self._worker.progress
            silent_s, progress = 0.0 if alive else silent_s + PING_S, self._worker.progress
        return f"it has been silent for {text.duration(silent_s)}, though its kernel answers"


async def _first_of(*calls: Coroutine[Any, Any, Any]) -> Any:
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.gather(*tasks, return_exceptions=True)
