"""Node 0's coordinator: users' calls on a private socket, and the workers' API on the network."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from muster.errors import BadInput
from muster.runtime.batch import hosts
from muster.runtime.hosting import OwnCoordinator, own_coordinator
from muster.runtime.multinode.joining import Admission
from muster.runtime.roles import NodeRole
from muster.runtime.run_logs import RunLogs
from muster_coordinator.auth import certificate
from muster_coordinator.multinode.api import Apology, NodeZero, NodeZeroApi
from muster_coordinator.multinode.placement import SeveralNodes
from muster_coordinator.multinode.roster import SECOND_TRY_S, Roster, Rules
from muster_coordinator.server.coordinator import Clock
from muster_proto import service_pb2_grpc
from muster_proto.rpc import tokens
from muster_proto.rpc.channels import PRIVATE_OPTIONS, grpc, let_calls_end
from muster_proto.rpc.sockets import listen_everywhere
from muster_proto.service_pb2 import Ending, MeetRequest, MeetResponse
from muster_proto.util.timeouts import within
from muster_worker.preflight import claims, network
from muster_worker.shim.logfile import Chunk

# For every node to hear how the job ended.
DISMISSAL_S = 5.0


def take_port(role: NodeRole, is_host: bool | None) -> tuple[int, socket.socket] | None:
    """The port and its claim if this is node 0. With no numbers, the first at its address is."""
    address = role.addresses[0]
    named = role.rank == 0 or (role.rank is None and is_host)
    if not named and (role.rank is not None or is_host is False or not _is_this_host(address)):
        return None
    for port in role.ports:
        if claim := claims.claim_port(port):
            return port, claim
    if named or not claims.holder_of(f"port/{role.ports[0]}"):
        raise BadInput(
            f"node 0 cannot listen on port {', '.join(map(str, role.ports))}, which is in use or "
            "not allowed; give every node another with --master-port or in --rdzv-endpoint, "
            "and only one node --node-rank 0"
        )
    return None


def _is_this_host(address: str) -> bool:
    # A pod's own name is not in DNS until the pod is ready.
    own_name = hosts.same_host(address, socket.gethostname())
    return own_name or any(map(network.is_own, network.resolve(address)))


@dataclass(frozen=True)
class Host:
    own: OwnCoordinator
    admission: Admission
    _coordinator: NodeZero

    def note_failed_start(self, rank: int, why: str) -> None:
        roster = self._coordinator.run.roster
        if not roster.has_heard_of(rank):
            remedy = (
                "Each node must be reachable with no password, and have Muster at the same path."
            )
            roster.refuse(roster.rules.hosts[rank], rank, why, self._coordinator.now(), remedy)

    async def dismiss(self, ending: Ending) -> None:
        self._coordinator.run.dismiss(ending)
        self._coordinator.settle()
        deadline = self._coordinator.now() + DISMISSAL_S
        while self._coordinator.members and self._coordinator.now() < deadline:
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def host(
    job_id: str,
    role: NodeRole,
    port: int,
    request: MeetRequest,
    secret: bytes,
    scratch: Path,
    keep: Callable[[int, Chunk], None],
) -> AsyncIterator[Host]:
    """`request` is this node's own, which sets the terms."""
    now = Clock()
    rules = Rules(
        role.min_nodes, role.max_nodes, dict(request.terms), role.join_s, role.last_call_s,
        role.rejoin_s, tuple(role.hosts),
    )  # fmt: skip
    run = SeveralNodes(job_id, Roster(rules, now()), now())
    coordinator = NodeZero(run, RunLogs(keep, run.jobs.find), now)
    key, pem = certificate.make()
    lifelines = await asyncio.start_server(coordinator.hold_lifeline, sock=listen_everywhere(0))
    own = coordinator.admit(request)
    own.lifeline_port = lifelines.sockets[0].getsockname()[1]
    api = NodeZeroApi(coordinator, role.key, secret, tokens.fingerprint_of(pem), own.lifeline_port)
    server = grpc.aio.server(options=PRIVATE_OPTIONS)
    service_pb2_grpc.add_NodesServicer_to_server(api, server)
    await _listen(server, port, key, pem)
    try:
        async with own_coordinator(coordinator, scratch) as private:
            yield Host(private, Admission(f"127.0.0.1:{port}", pem, own), coordinator)
    finally:
        lifelines.close()
        await server.stop(grace=0.5)
        await let_calls_end(0.2)


async def apologise(role: NodeRole, port: int, secret: bytes, problem: str) -> None:
    """Tell the other nodes why there is no job, or they would wait their full time for it."""
    key, pem = certificate.make()
    apology = Apology(problem, role.key, secret, tokens.fingerprint_of(pem), role.max_nodes - 1)
    meet: grpc.RpcMethodHandler[MeetRequest, MeetResponse] = grpc.unary_unary_rpc_method_handler(
        apology.Meet, MeetRequest.FromString, MeetResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler("muster.v1.Nodes", {"Meet": meet})
    server = grpc.aio.server(handlers=[handler], options=PRIVATE_OPTIONS)
    await _listen(server, port, key, pem)
    with contextlib.suppress(asyncio.TimeoutError):
        await within(apology.heard.wait(), SECOND_TRY_S)
    await server.stop(grace=0.5)


async def _listen(server: grpc.aio.Server, port: int, key: bytes, pem: bytes) -> None:
    try:
        server.add_secure_port(f"[::]:{port}", grpc.ssl_server_credentials([(key, pem)]))
    except RuntimeError as error:
        raise BadInput(f"node 0 cannot listen on port {port}") from error
    await server.start()
