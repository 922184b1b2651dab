"""Finding node 0, and being admitted by it."""

import asyncio
import concurrent.futures
import contextlib
import hmac
import os
import secrets
import socket
import ssl
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

import tenacity

from muster.errors import BadInput, Denied, Rejected, Unreachable
from muster.runtime.roles import NodeRole
from muster_proto import service_pb2_grpc
from muster_proto.rpc import meeting, tokens
from muster_proto.rpc.channels import PRIVATE_OPTIONS, grpc
from muster_proto.service_pb2 import MeetRequest, MeetResponse
from muster_proto.util import text
from muster_worker.preflight import network

T = TypeVar("T")

MEET_S = 20.0


@dataclass(frozen=True)
class Admission:
    target: str
    certificate: bytes
    response: MeetResponse

    def channel(self) -> grpc.aio.Channel:
        bearer = self.response.secret or "none"
        route = tokens.pinned_route(self.target, self.certificate, bearer, PRIVATE_OPTIONS)
        return grpc.aio.secure_channel(route.target, route.credentials, route.options)


async def join_node_0(
    role: NodeRole, request: MeetRequest, secret: bytes, wait_s: float
) -> Admission:
    """Tries every address and port until one is the job's. Raises MusterError."""
    problems: dict[str, str] = {}
    turn, met = asyncio.Lock(), list[Admission]()

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type((grpc.aio.AioRpcError, OSError, ValueError)),
        wait=tenacity.wait_exponential(multiplier=0.05, exp_base=1.02, max=1),
    )
    async def keep_trying(address: str) -> Admission:
        try:
            target, pem = await _in_thread(lambda: tokens.fetch_certificate(address))
            async with turn:  # two addresses may lead to the one node 0
                met[:] = met or [await _meet(target, pem, request, secret)]
                return met[0]
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise Denied(f"node 0 at {address} refuses this node: {error.details()}") from None
            taken = error.code() == grpc.StatusCode.NOT_FOUND
            problems[address] = str(error.details()) if taken else "it does not answer as Muster"
            raise
        except (OSError, ValueError) as error:
            problems[address] = _in_words(error)
            raise

    hosts = await _in_thread(lambda: _addresses(role))
    places = [tokens.join_address(host, port) for port in role.ports for host in hosts]
    calls = [asyncio.create_task(keep_trying(address)) for address in places]
    try:
        limit_s = min(wait_s, 1e9)
        done, _ = await asyncio.wait(calls, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    if done:
        return done.pop().result()
    tried = "; ".join(f"{place}: {problems.get(place, _DROPPED)}" for place in places[: len(hosts)])
    first = f" ({role.hosts[0]})" if role.hosts else ""
    raise Unreachable(f"node 0{first} did not answer within {text.duration(wait_s)}. {tried}")


async def _meet(target: str, pem: bytes, request: MeetRequest, secret: bytes) -> Admission:
    fingerprint = tokens.fingerprint_of(pem)
    request.nonce = secrets.token_bytes(32)
    request.proof = meeting.proof(secret, "node", fingerprint, request.nonce)
    async with Admission(target, pem, MeetResponse()).channel() as channel:
        nodes = cast("service_pb2_grpc.NodesAsyncStub", service_pb2_grpc.NodesStub(channel))
        response = await nodes.Meet(request, timeout=MEET_S)
    expected = meeting.proof(secret, "host", fingerprint, request.nonce)
    if not hmac.compare_digest(response.proof, expected):
        raise Denied(
            f"what answers for node 0 at {target} does not have this node's {meeting.SECRET}"
        )
    if response.problem:
        raise BadInput(f"node 0 cannot run the job: {response.problem}")
    if response.refusal:
        raise Rejected(f"node 0 refuses this node: {response.refusal}")
    return Admission(target, pem, response)


_DROPPED = "no answer; the host is down, or a firewall drops the port"


def _in_words(error: OSError | ValueError) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "the port is closed; node 0 has not started, or a firewall rejects the port"
    if isinstance(error, socket.gaierror | UnicodeError):
        return "the name is not known"
    if isinstance(error, ssl.SSLError | ConnectionError):
        return "something other than Muster listens there"
    return _DROPPED if isinstance(error, TimeoutError) else str(getattr(error, "strerror", error))


def _addresses(role: NodeRole) -> list[str]:
    """Slurm's name for a node need not be one that the resolver knows."""
    found = list(role.addresses)
    if role.hosts and "SLURM_JOB_ID" in os.environ and not network.resolve(role.hosts[0]):
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            command = ["scontrol", "show", "node", role.hosts[0]]
            words = subprocess.run(
                command, capture_output=True, text=True, timeout=10
            ).stdout.split()
            found += [word.partition("=")[2] for word in words if word.startswith("NodeAddr=")]
        found += filter(None, [os.environ.get("SLURM_LAUNCH_NODE_IPADDR")])
    return list(dict.fromkeys(found))


async def _in_thread(call: Callable[[], T]) -> T:
    """A daemon, so that a host or a resolver that never answers does not delay the exit."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
