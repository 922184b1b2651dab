"""The service for shells: it joins a user's stream to a worker's, and keeps none of the traffic."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from muster_analysis.watch import idle_gpus
from muster_coordinator import lifecycle
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.scheduling.admission import Refused, TooMany
from muster_coordinator.server.coordinator import Context, Coordinator
from muster_proto import job_pb2, shell_pb2_grpc, specs
from muster_proto import shell_pb2 as api
from muster_proto.contract_json import word
from muster_proto.job_pb2 import JobSpec
from muster_proto.node_pb2 import Placement
from muster_proto.rpc.channels import grpc
from muster_proto.state_pb2 import Job
from muster_proto.util import text
from muster_proto.util.timeouts import within

MAX_SHELLS = 50  # for each user
# For a worker to answer the wish for a terminal beside a job.
ANSWER_S = 15.0


@dataclass
class _Session:
    key: str
    job: Job
    terminal: api.TerminalOptions
    # Of a terminal beside the job. Both are empty if the job is the shell.
    node: str = ""
    attempt_id: str = ""
    # The node's name and its call.
    worker: "asyncio.Future[tuple[str, Context]]" = field(default_factory=asyncio.Future)
    # The worker has been told what to start, so input may follow.
    started: asyncio.Event = field(default_factory=asyncio.Event)
    over: asyncio.Event = field(default_factory=asyncio.Event)
    has_exited: bool = False
    # A call takes one write at a time.
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class ShellsApi(shell_pb2_grpc.ShellsServicer):
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._cluster = coordinator, coordinator.cluster
        self._sessions: dict[str, _Session] = {}
        self._freeing: set[asyncio.Task[None]] = set()
        # Their connections went with the coordinator before this one.
        for job in self._cluster.jobs.values():
            if job.spec.shell:
                self._free(job)

    # The stubs do not know that a handler may stream through its context, as Open and Serve do.
    async def Open(self, _: object, context: Context) -> None:  # type: ignore[override]
        async with self._coordinator.request(context):
            user = await self._coordinator.caller(context, "user")
            if (first := await self._next_from_user(context)) is None:
                return
            session = await self._begin(first.request, user, context)
        self._sessions[session.key] = session
        self._coordinator.wake(f"terminals {session.node}")
        tasks = [
            asyncio.create_task(part(session, context))
            for part in (self._pass_output, self._pass_input, self._guard, self._warn)
        ]
        try:
            done, _pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            endings = [task.result() for task in tasks if task in done]
        finally:
            for task in tasks:
                task.cancel()
            del self._sessions[session.key]
            session.over.set()
            self._coordinator.wake(f"terminals {session.node}")
            if not (session.attempt_id or session.has_exited):
                self._free(session.job)
        if endings[0]:
            await context.abort(grpc.StatusCode.ABORTED, endings[0])

    async def Wanted(
        self, request: api.WantedRequest, context: Context
    ) -> AsyncIterator[api.WantedResponse]:
        node = (await self._coordinator.caller(context, "node")).name

        def read() -> api.WantedResponse:
            here = (session for session in self._sessions.values() if session.node == node)
            return api.WantedResponse(terminals={s.key: s.attempt_id for s in here})

        async for wanted in self._coordinator.changes(f"terminals {node}", read, context, "node"):
            yield wanted

    async def Serve(self, _: object, context: Context) -> None:  # type: ignore[override]
        node = (await self._coordinator.caller(context, "node")).name
        first = await _read(context)
        session = self._sessions.get(first.key) if first else None
        if session is None or session.worker.done() or node != _node_of(session):
            await context.abort(grpc.StatusCode.NOT_FOUND, "nobody waits for that terminal")
        session.worker.set_result((node, context))
        await session.over.wait()

    async def _begin(self, request: api.ShellRequest, user: Identity, context: Context) -> _Session:
        if sum(s.job.info.owner == user.name for s in self._sessions.values()) >= MAX_SHELLS:
            raise TooMany(f"you have {MAX_SHELLS} shells open, which is as many as one user may")
        terminal = request.terminal
        if terminal.ByteSize() > specs.MAX_SPEC_BYTES:
            raise Refused("the command is larger than 1 MiB")
        if "\0" in terminal.type or any(b"\0" in each for each in terminal.command):
            raise Refused("an argument or a variable holds a NUL character")
        if request.HasField("spec"):
            job = self._submit(request.spec, user)
            return _Session(job.info.id, job, terminal)
        job = self._cluster.jobs.find(request.job_id)
        if job.info.owner != user.name:
            await context.abort(
                grpc.StatusCode.PERMISSION_DENIED,
                f"job {job.info.id} belongs to {job.info.owner}, and only they get a shell there",
            )
        if job.info.state != job_pb2.JOB_STATE_RUNNING:
            state = word(job_pb2.JobState, job.info.state)
            raise Refused(f"job {job.info.id} is not running; its state is {state}")
        nodes = [node.name for node in job.attempts[-1].nodes]
        if request.node not in ("", *nodes):
            asked = text.printable(request.node)[:80]
            raise Refused(f"job {job.info.id} runs on {', '.join(nodes)}, not on {asked}")
        node = request.node or nodes[0]
        return _Session(uuid.uuid4().hex, job, terminal, node, job.attempts[-1].id)

    def _submit(self, spec: JobSpec, user: Identity) -> Job:
        if spec.max_restarts or spec.max_nodes > 1 or spec.launcher != job_pb2.LAUNCHER_EXEC:
            raise Refused("a shell is one command on one node, and is never restarted")
        spec.shell = True
        spec.ClearField("notify")  # its user is there, and the URLs hold secrets
        job_id = self._cluster.submit(
            spec, user.name, "", uuid.uuid4().hex, self._coordinator.now()
        )
        return self._cluster.jobs[job_id]

    # Each of the next four ends the session by returning, with any reason for the user.

    async def _pass_output(self, session: _Session, user: Context) -> str:
        with contextlib.suppress(grpc.aio.BaseError):
            await user.write(api.OpenResponse(job_id=session.job.info.id))
            node, worker = await session.worker
            await worker.write(api.ServeResponse(start=_start(session, node)))
            await user.write(api.OpenResponse(node=node))
            session.started.set()
            while message := await _read(worker):
                session.has_exited = message.output.HasField("exit_code")
                async with session.writing:
                    await user.write(api.OpenResponse(output=message.output))
                if session.has_exited or message.output.error:
                    return ""
        return "the connection to the node is gone"

    async def _pass_input(self, session: _Session, user: Context) -> str:
        while message := await self._next_from_user(user):
            if message.HasField("input"):
                await session.started.wait()
                # A worker that has gone may have left output, and its exit code, to be read.
                with contextlib.suppress(grpc.aio.BaseError):
                    await session.worker.result()[1].write(api.ServeResponse(input=message.input))
        return f"nothing came from you for {text.duration(self._cluster.nodes.timeout_s)}"

    async def _guard(self, session: _Session, user: Context) -> str:
        """It also ends the call when the token is revoked."""
        job, began = session.job, self._coordinator.now()
        async for _ in self._coordinator.wakings(f"job {job.info.id}", user, "user"):
            if not session.attempt_id:
                if specs.has_ended(job.info) and not session.worker.done():
                    break
            elif not job.parts or job.attempts[-1].id != session.attempt_id:
                return f"job {job.info.id} no longer runs on {session.node}"
            elif not session.worker.done() and self._coordinator.now() - began > ANSWER_S:
                return f"the worker on {session.node} is away, or is of a release with no shells"
        return ""

    async def _warn(self, session: _Session, user: Context) -> str:
        """Each time that the job's GPUs have been idle for long enough to endanger it."""
        job, told_at = session.job, 0.0
        await session.started.wait()
        while True:
            found = next((f for f in job.findings if f.code == idle_gpus.CODE), None)
            if found and job.idle_warned_at > told_at:
                told_at, line = job.idle_warned_at, f"\r\nmuster: {found.summary}\r\n"
                output = api.TerminalOutput(stream=2, data=line.encode())
                with contextlib.suppress(grpc.aio.BaseError):
                    async with session.writing:
                        await user.write(api.OpenResponse(output=output))
            await asyncio.sleep(1)

    async def _next_from_user(self, context: Context) -> api.OpenRequest | None:
        """TCP alone takes minutes to notice a laptop that has been closed."""
        try:
            message: api.OpenRequest | None = await within(
                _read(context), self._cluster.nodes.timeout_s
            )
        except asyncio.TimeoutError:
            return None
        return message

    def _free(self, job: Job) -> None:
        task = asyncio.create_task(self._cancel(job))
        self._freeing.add(task)
        task.add_done_callback(self._freeing.discard)

    async def _cancel(self, job: Job) -> None:
        """Again and again, while the disk is full. A job that is ending keeps its own reason."""
        while not (specs.has_ended(job.info) or (job.parts and job.attempts[-1].outcome)):
            now = self._coordinator.now()
            with self._coordinator.surviving(), self._cluster.jobs.changing(now, job):
                lifecycle.cancel(job, None, now)
            self._coordinator.settle()
            await asyncio.sleep(1)


async def _read(context: Context) -> Any:
    """None at the end of the stream."""
    message = await context.read()
    return None if message is grpc.aio.EOF else message


def _node_of(session: _Session) -> str:
    job = session.job
    return session.node or (job.attempts[-1].nodes[0].name if lifecycle.is_launching(job) else "")


def _start(session: _Session, node: str) -> api.TerminalStart:
    job = session.job
    share = next(each for each in job.attempts[-1].nodes if each.name == node)
    env = specs.placement_env(Placement(gpus=share.gpus, env=share.env))
    env["MUSTER_JOB_ID"] = job.info.id
    if job.spec.shell:
        env[specs.SHELL_GPUS] = ",".join(
            g.uuid for g in share.machine.gpus if g.index in share.gpus
        )
    return api.TerminalStart(terminal=session.terminal, spec=job.spec, env=env)
