import os
import socket
import sys

import click

from muster import places
from muster.client import Client
from muster.console.output import say
from muster.errors import BadInput, Denied, Unreachable
from muster_proto.rpc.sockets import peer_of
from muster_proto.rpc.tokens import BadToken, Token, login_socket
from muster_proto.util.files import replace_whole
from muster_worker.accounts import FIRST_ORDINARY_UID


@click.command()
@click.argument("token", required=False)
@click.option(
    "--port", type=click.IntRange(1, 65535), help="Which coordinator, if this host has several."
)
def login(token: str | None, port: int | None) -> None:
    """Save your TOKEN; `-` reads standard input. On the coordinator's host you need none."""
    given = sys.stdin.read(1 << 16) if token == "-" else token or _ask_the_coordinator(port)
    try:
        clean = Token.decode(given, "user").encode()
    except BadToken as error:
        raise BadInput(str(error)) from error
    Client(clean).jobs(limit=1)  # a token that does not work must not replace one that does
    path = places.token_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_whole(path, clean + "\n", secret=True)
    except OSError as error:
        raise BadInput(f"cannot save the token in {path}: {error.strerror}") from error
    say(f"logged in; the token is in {path}")


def _ask_the_coordinator(port: int | None) -> str:
    with socket.socket(socket.AF_UNIX) as caller:
        caller.settimeout(15)
        try:
            caller.connect(login_socket(port))
            uid = peer_of(caller).uid
            # Anyone can take the socket's name, and would then be sent this user's jobs.
            if uid >= FIRST_ORDINARY_UID and uid != os.getuid():
                raise Denied(f"the coordinator here is the user {uid}'s own; ask them for a token")
            answer = caller.makefile(errors="replace").read(1 << 16)
        except OSError as error:
            raise Unreachable(
                "no coordinator answers on this host; ask your administrator for a token, "
                "and run `muster login TOKEN`"
            ) from error
    if answer.startswith("error: "):
        raise Denied(answer.removeprefix("error: "))
    return answer
