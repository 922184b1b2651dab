"""The worker as a service: joining a cluster, and staying connected to it."""

import asyncio
import dataclasses
import json
import logging
import secrets
from pathlib import Path

import tenacity

from muster_proto import service_pb2_grpc
from muster_proto.rpc.channels import grpc
from muster_proto.rpc.tokens import BadToken, NoAnswer, Token, find_route
from muster_proto.service_pb2 import JoinRequest
from muster_proto.util.files import replace_whole
from muster_worker.service.worker import Worker

MEMBERSHIP = "node.json"
CALL_S = 15.0

log = logging.getLogger("muster")


class Denied(Exception):
    """The coordinator does not accept this node, and asking again will not change that."""


@dataclasses.dataclass(frozen=True)
class Membership:
    name: str
    token: Token
    # False from when the secret is made until the coordinator has confirmed it.
    joined: bool


def read_membership(state: Path) -> Membership | None:
    try:
        saved = json.loads((state / MEMBERSHIP).read_text())
        return Membership(saved["name"], Token.decode(saved["token"], "node"), saved["joined"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, BadToken) as error:
        raise BadToken(f"{state / MEMBERSHIP} is damaged; delete it and join again") from error


def join(state: Path, name: str, token: Token, earlier: Membership | None) -> Membership:
    """Blocks. Raises Denied and NoAnswer."""
    same = earlier and (earlier.name, earlier.token.fingerprint) == (name, token.fingerprint)
    secret = earlier.token.secret if earlier and same else secrets.token_urlsafe(32)
    member = Membership(name, dataclasses.replace(token, kind="node", secret=secret), False)
    if not (earlier and earlier.joined):
        _save(state, member)
    route = find_route(token)
    try:
        with grpc.secure_channel(route.target, route.credentials, route.options) as channel:
            service_pb2_grpc.NodesStub(channel).Join(
                JoinRequest(node=name, secret=secret), timeout=CALL_S
            )
    except grpc.RpcError as error:
        if error.code() in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.INVALID_ARGUMENT):
            raise Denied(error.details()) from error
        raise NoAnswer(f"the coordinator did not take this node: {error.details()}") from error
    member = dataclasses.replace(member, joined=True)
    if member != earlier:  # a worker must start on a full disk too
        _save(state, member)
    return member


def _save(state: Path, member: Membership) -> None:
    fields = {"name": member.name, "token": member.token.encode(), "joined": member.joined}
    replace_whole(state / MEMBERSHIP, json.dumps(fields), secret=True)


async def stay_connected(worker: Worker, token: Token) -> None:
    """Ends only with Denied. Jobs go on through any outage: it may be the coordinator's."""
    last_problem = ""

    @tenacity.retry(
        retry=tenacity.retry_if_exception_type(NoAnswer),
        wait=tenacity.wait_fixed(0.3) + tenacity.wait_random(0, 1),
    )
    async def connect() -> None:
        nonlocal last_problem
        try:
            route = await asyncio.to_thread(find_route, token)
            async with grpc.aio.secure_channel(
                route.target, route.credentials, route.options
            ) as channel:
                log.info("connected to %s", route.target)
                last_problem = ""
                await worker.serve(channel)
            raise NoAnswer("the coordinator ended the call")
        except (NoAnswer, grpc.aio.AioRpcError) as error:
            if (
                isinstance(error, grpc.aio.AioRpcError)
                and error.code() == grpc.StatusCode.UNAUTHENTICATED
            ):
                raise Denied(error.details()) from error
            problem = str(error if isinstance(error, NoAnswer) else error.details())
            if problem != last_problem:
                log.warning("%s; jobs go on, and the worker keeps trying", problem)
            last_problem = problem
            raise NoAnswer from error

    await connect()
