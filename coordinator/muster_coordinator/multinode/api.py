"""What node 0 serves to the network: the workers' API, to nodes that have the job's secret."""

import asyncio
import contextlib
import functools
import hmac
import secrets
from collections.abc import AsyncIterator

from muster_coordinator.auth.credentials import Identity
from muster_coordinator.multinode.placement import SeveralNodes
from muster_coordinator.multinode.roster import TurnedAway
from muster_coordinator.server.coordinator import Clock, Context, Coordinator, bearer_of
from muster_coordinator.server.nodes_api import NodesApi
from muster_coordinator.storage.logs import Logs
from muster_proto import service_pb2 as api
from muster_proto.rpc import meeting
from muster_proto.rpc.channels import grpc
from muster_proto.util import text
from muster_proto.util.timeouts import within

# From a node's admission to its first report.
FIRST_REPORT_S = 60.0


class NodeZero(Coordinator):
    """Users' calls come only by the private socket. A node's need the bearer that it was given."""

    def __init__(self, run: SeveralNodes, logs: Logs, now: Clock) -> None:
        super().__init__(run, logs, now)
        self.run = run
        self.members: dict[str, str] = {}  # by bearer

    async def caller(self, context: Context, kind: str) -> Identity:
        if kind == "user":
            return await super().caller(context, kind)
        name = self.members.get(bearer_of(context))
        if name is None or kind != "node":
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "that is no node of this job")
        return Identity(kind, name)

    def admit(self, request: api.MeetRequest) -> api.MeetResponse:
        """Raises TurnedAway."""
        name = self.run.roster.admit(_name(request), _rank(request), request.terms, self.now())
        bearer = secrets.token_hex(32)
        # A wedged node that was given up may wake, and must not be taken for its successor.
        self.members = {known: own for known, own in self.members.items() if own != name}
        self.members[bearer] = name
        self.run.admitted(name, self.now())
        asyncio.get_running_loop().call_later(FIRST_REPORT_S, self._drop_if_silent, bearer)
        return api.MeetResponse(node=name, secret=bearer, job_id=self.run.job_id)

    def drop(self, bearer: str, why: str) -> None:
        if (name := self.members.pop(bearer, "")) in self.run.roster.members:
            self.run.lose(name, why, self.now())
            self.settle()

    async def hold_lifeline(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        ended = (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ended):
            shown = await within(reader.readexactly(meeting.TAG_BYTES), FIRST_REPORT_S)
            for bearer in [known for known in self.members if meeting.tag(known) == shown]:
                answer = functools.partial(writer.write, meeting.PING)
                closed = await meeting.hold_lifeline(reader, writer, answer)
                self.drop(bearer, _GONE if closed else _CUT_OFF)

    def _drop_if_silent(self, bearer: str) -> None:
        node = self.run.nodes.get(self.members.get(bearer, ""))
        if not (node and node.connected):
            self.drop(bearer, _GONE)


_GONE = "was lost: its `muster run` has gone"
_CUT_OFF = f"was lost: it has not answered for {meeting.LOST_AFTER_S} s"


class NodeZeroApi(NodesApi):
    def __init__(
        self, coordinator: NodeZero, key: str, secret: bytes, fingerprint: str, port: int
    ) -> None:
        """`port` is the lifelines'."""
        super().__init__(coordinator)
        self._host, self._key, self._secret = coordinator, key, secret
        self._fingerprint, self._port = fingerprint, port

    async def Meet(self, request: api.MeetRequest, context: Context) -> api.MeetResponse:
        roster, now = self._host.run.roster, self._host.now()
        # A script may run one job after another, and a node may be quicker than node 0.
        if request.job_key != self._key or not self._host.run.jobs:
            await context.abort(grpc.StatusCode.NOT_FOUND, "another job listens there")
        expected = meeting.proof(self._secret, "node", self._fingerprint, request.nonce)
        if not hmac.compare_digest(request.proof, expected):
            why = f"has another {meeting.SECRET} than node 0"
            refusal = roster.refuse(_name(request), _rank(request), why, now)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refusal))
        try:
            if problem := text.printable(request.problem)[:500]:
                remedy = "The script, its folder and the interpreter must exist on every node."
                why = f"cannot run the job: {problem}"
                raise roster.refuse(_name(request), _rank(request), why, now, remedy)
            response = self._host.admit(request)
        except TurnedAway as refusal:
            response = api.MeetResponse(refusal=str(refusal))
        response.proof = meeting.proof(self._secret, "host", self._fingerprint, request.nonce)
        response.lifeline_port = self._port
        return response

    async def Sync(
        self, requests: AsyncIterator[api.SyncRequest], context: Context
    ) -> AsyncIterator[api.SyncResponse]:
        bearer = bearer_of(context)
        try:
            async for response in super().Sync(requests, context):
                yield response
        finally:
            self._host.drop(bearer, _GONE)


class Apology:
    """All that a node 0 serves that cannot run the job, until `expected` nodes have heard why."""

    def __init__(
        self, problem: str, key: str, secret: bytes, fingerprint: str, expected: int
    ) -> None:
        self._problem, self._key, self._secret = problem, key, secret
        self._fingerprint, self._expected = fingerprint, expected
        self.heard = asyncio.Event()

    async def Meet(self, request: api.MeetRequest, context: Context) -> api.MeetResponse:
        expected = meeting.proof(self._secret, "node", self._fingerprint, request.nonce)
        if request.job_key != self._key or not hmac.compare_digest(request.proof, expected):
            await context.abort(grpc.StatusCode.NOT_FOUND, "another job listens there")
        self._expected -= 1
        if self._expected <= 0:
            self.heard.set()
        proof = meeting.proof(self._secret, "host", self._fingerprint, request.nonce)
        return api.MeetResponse(proof=proof, problem=self._problem)


def _name(request: api.MeetRequest) -> str:
    return "".join(text.printable(request.node).split())[:100] or "unnamed"


def _rank(request: api.MeetRequest) -> int | None:
    return request.node_rank if request.HasField("node_rank") else None
