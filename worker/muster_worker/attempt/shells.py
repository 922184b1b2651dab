"""A node's shells: those that are jobs themselves, and those beside a job."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, cast

from muster_proto import shell_pb2 as api
from muster_proto import shell_pb2_grpc
from muster_proto.node_pb2 import Assignment
from muster_proto.rpc.channels import grpc
from muster_proto.specs import HANG_UP_GRACE_S
from muster_proto.util import text
from muster_worker import accounts
from muster_worker.attempt.terminal import Call, Terminal
from muster_worker.attempt.workspaces import ServiceWorkspace
from muster_worker.settings import Settings
from muster_worker.shim.messages import Account
from muster_worker.shim_client import Supervised

log = logging.getLogger("muster")


class Shells:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # They outlast their attempts, so that a user who reads slowly keeps no GPU.
        self._tasks: set[asyncio.Task[None]] = set()

    async def serve(
        self, channel: grpc.aio.Channel, launched: Callable[[], Mapping[str, Assignment]]
    ) -> None:
        """Give the terminals that are wanted beside the `launched` attempts, until cancelled."""
        self._stub = cast("shell_pb2_grpc.ShellsAsyncStub", shell_pb2_grpc.ShellsStub(channel))
        # Each is cancelled to hang up, since the call's end is not heard behind unread input.
        beside: dict[str, asyncio.Future[None]] = {}
        try:
            # A coordinator of an earlier release has no such call, and wants no terminal.
            with contextlib.suppress(grpc.aio.AioRpcError):
                async for wanted in self._stub.Wanted(api.WantedRequest()):
                    for key in set(beside) - set(wanted.terminals):
                        beside.pop(key).cancel()
                    for key, attempt_id in wanted.terminals.items():
                        if key not in beside and (assignment := launched().get(attempt_id)):
                            beside[key] = asyncio.Future()
                            self._keep(self._run_beside(key, assignment, beside[key]))
        finally:
            for unwanted in beside.values():
                unwanted.cancel()

    async def answer(self, job_id: str, account: Account | None) -> Terminal:
        """The terminal of a job that is a shell."""
        return Terminal(*await self._dial(job_id), account, self._settings.hardware.shell_env)

    def relay(self, terminal: Terminal, shim: Supervised) -> None:
        self._keep(terminal.relay(shim))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _dial(self, key: str) -> tuple[Call, api.TerminalStart]:
        call = self._stub.Serve()
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await call.write(api.ServeRequest(key=key))
            if isinstance(first := await call.read(), api.ServeResponse):
                return call, first.start
        raise ConnectionError("nobody is connected to the shell")

    async def _run_beside(
        self, key: str, assignment: Assignment, unwanted: "asyncio.Future[None]"
    ) -> None:
        try:
            call, start = await self._dial(key)
        except ConnectionError:
            return
        workspace = ServiceWorkspace(self._settings)
        try:
            # The owner is the one that this node launched the job as.
            await workspace.set_up_beside(assignment, start.spec)
            log.info("job %s: %s opens a shell beside it", assignment.job_id, assignment.owner)
            env = self._settings.hardware.shell_env
            await self._run(Terminal(call, start, workspace.job.account, env), workspace, unwanted)
        except (accounts.NotAllowed, OSError) as error:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
                refusal = api.TerminalOutput(error=text.printable(str(error)))
                await call.write(api.ServeRequest(output=refusal))
                await call.code()
        finally:
            call.cancel()
            await workspace.remove()

    async def _run(
        self, terminal: Terminal, workspace: ServiceWorkspace, unwanted: "asyncio.Future[None]"
    ) -> None:
        """Under a shim of its own, so that nothing in it is taken for one of the job's ranks."""
        try:
            shim = Supervised.start("terminal", workspace.job, grace_s=HANG_UP_GRACE_S)
        except OSError:
            terminal.close()
            raise
        shim.order(terminal.order, terminal.streams)
        await asyncio.gather(terminal.relay(shim, unwanted), _until_gone(shim, terminal))


async def _until_gone(shim: Supervised, terminal: Terminal) -> None:
    while shim.end is None:
        await shim.events(1.0)
    terminal.tell_of_end(shim)
    await shim.close()
