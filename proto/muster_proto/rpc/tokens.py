"""Tokens, and connecting with one.

A token holds the coordinator's addresses, its certificate's fingerprint and a secret. The secret is
sent only to a server that has proven that it holds that certificate's key.
"""

import base64
import binascii
import hashlib
import json
import queue
import socket
import ssl
import threading
from dataclasses import dataclass, field
from typing import Any

from muster_proto.rpc.channels import CHANNEL_OPTIONS, grpc

PREFIX = "muster1."
SERVER_NAME = "muster-coordinator"
CONNECT_S = 5.0


class BadToken(Exception):
    pass


class NoAnswer(Exception):
    """No address leads to the token's coordinator."""


@dataclass(frozen=True)
class Token:
    # "join", "node" or "user".
    kind: str
    addresses: tuple[str, ...]
    fingerprint: str
    secret: str = field(repr=False)

    def encode(self) -> str:
        packed = json.dumps(
            [self.kind, self.addresses, self.fingerprint, self.secret], separators=(",", ":")
        )
        return PREFIX + base64.urlsafe_b64encode(packed.encode()).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str, kind: str) -> "Token":
        # Mail and chat programs wrap long lines, and Windows adds a mark at the start.
        packed = "".join(text.split()).strip("\ufeff\"'`")
        try:
            if not packed.startswith(PREFIX):
                raise BadToken(f"that is not a Muster token, which begins with {PREFIX}")
            found, addresses, *rest = json.loads(
                base64.urlsafe_b64decode(packed[len(PREFIX) :] + "==")
            )
            token = cls(str(found), tuple(map(str, addresses)), *map(str, rest))
            for address in token.addresses:
                split_address(address)
        except (binascii.Error, ValueError, TypeError) as error:
            raise BadToken("the token is cut short or damaged") from error
        if token.kind != kind:
            raise BadToken(f"that is a {token.kind} token, and this needs a {kind} token")
        return token


@dataclass(frozen=True)
class Route:
    """The arguments of a secure channel, synchronous or not."""

    target: str
    credentials: grpc.ChannelCredentials
    options: tuple[tuple[str, Any], ...]


def fingerprint_of(pem: bytes) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem.decode())).hexdigest()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(f"'{address}' is not HOST:PORT")
    return host.strip("[]"), int(port)


def login_socket(port: int | None) -> str:
    return "\0muster/login" + (f"/{port}" if port else "")


def pinned_route(
    target: str, pem: bytes, secret: str, options: tuple[tuple[str, Any], ...] = CHANNEL_OPTIONS
) -> Route:
    bearer = grpc.access_token_call_credentials(secret)
    credentials = grpc.composite_channel_credentials(grpc.ssl_channel_credentials(pem), bearer)
    return Route(target, credentials, (*options, ("grpc.ssl_target_name_override", SERVER_NAME)))


def find_route(token: Token) -> Route:
    """Blocks. grpcio cannot pin a certificate, so it is fetched, checked and trusted alone."""
    results: queue.SimpleQueue[Route | str] = queue.SimpleQueue()

    def try_address(address: str) -> None:
        try:
            target, pem = fetch_certificate(address)
        except (OSError, ValueError) as error:
            results.put(f"{address}: {getattr(error, 'strerror', None) or error}")
            return
        if fingerprint_of(pem) != token.fingerprint:
            results.put(f"{address}: its certificate is not the token's, so nothing was sent")
            return
        results.put(pinned_route(target, pem, token.secret))

    for address in token.addresses:
        # Daemons, so that an address that never answers does not delay the command's exit.
        threading.Thread(target=try_address, args=(address,), daemon=True).start()
    problems = []
    for _ in token.addresses:
        if isinstance(result := results.get(), Route):
            return result
        problems.append(result)
    raise NoAnswer(f"cannot reach the coordinator ({'; '.join(sorted(problems))})")


def fetch_certificate(address: str) -> tuple[str, bytes]:
    """With the numeric address that answered, so that gRPC need not resolve the name again."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(split_address(address), CONNECT_S) as plain,
        context.wrap_socket(plain, do_handshake_on_connect=False) as secure,
    ):
        try:
            secure.do_handshake()
        except TimeoutError:  # unlike a connection that times out, this shows that the port is open
            raise ConnectionError("the TLS handshake timed out") from None
        pem = ssl.DER_cert_to_PEM_cert(secure.getpeercert(binary_form=True) or b"")
        return join_address(*secure.getpeername()[:2]), pem.encode()
