import contextlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import click

from muster.console.output import say, show, show_json, show_table
from muster.errors import BadInput
from muster.spec.options import parse_duration
from muster_coordinator.auth import credentials, issuing
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.storage import state_folder, store
from muster_proto.contract_json import SCHEMA
from muster_proto.util import text

state_option = click.option(
    "--state-dir",
    "state",
    type=Path,
    default="/var/lib/muster-coordinator",  # as in the shipped unit
    show_default=True,
    metavar="DIR",
    help="The coordinator's.",
)


@click.group()
def token() -> None:
    """Make, list and revoke tokens, on the coordinator's host."""


@token.command()
@state_option
@click.option("--expires", default="1h", show_default=True, metavar="TIME")
def join(state: Path, expires: str) -> None:
    """Print a token with which any number of nodes can join, until it expires."""
    with _database(state) as database:
        show([issuing.token_for(database, Identity("join", ""), _lifetime(expires)).encode()])


@token.command()
@click.argument("name")
@state_option
@click.option("--admin", is_flag=True, help="May see and cancel any job, and drain nodes.")
@click.option("--expires", default="off", show_default=True, metavar="TIME")
def user(name: str, state: Path, admin: bool, expires: str) -> None:
    """Print a token whose jobs run as the account NAME."""
    if not credentials.NAME.fullmatch(name):
        raise BadInput(f"'{name}' is not an account's name")
    with _database(state) as database:
        admin = admin or issuing.runs_the_cluster(name, state.stat().st_uid)
        show(
            [
                issuing.token_for(
                    database, Identity("user", name, admin), _lifetime(expires)
                ).encode()
            ]
        )


@token.command("list")
@state_option
@click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
def list_tokens(state: Path, as_json: bool) -> None:
    """List the tokens that hold. Their secrets are not stored."""
    with _database(state) as database:
        found = credentials.listed(database, time.time())
    if as_json:
        show_json({"schema": SCHEMA, "tokens": [entry._asdict() for entry in found]})
    else:
        rows = (
            [
                t.id,
                "admin" if t.admin else t.kind,
                t.name,
                _moment(t.created_at),
                _moment(t.expires_at),
            ]
            for t in found
        )
        show_table(("ID", "KIND", "NAME", "MADE", "EXPIRES"), rows)


@token.command()
@click.argument("which", metavar="ID|user:NAME|node:NAME|join")
@state_option
def revoke(which: str, state: Path) -> None:
    """Revoke one token, or all of a user's, a node's, or every join token."""
    with _database(state) as database:
        entries = credentials.listed(database, time.time())
        chosen = [t for t in entries if which in (t.id, f"{t.kind}:{t.name}".rstrip(":"))]
        if not chosen:
            raise BadInput(f"no token is {which}; `muster token list` shows them")
        for entry in chosen:
            credentials.revoke(database, entry.id)
    say(f"revoked {text.counted(len(chosen), 'token')}")


@contextlib.contextmanager
def _database(state: Path) -> Iterator[store.Store]:
    path = state.absolute() / store.FILE
    if not os.path.exists(path):
        if os.path.isdir(state) and not os.access(state, os.X_OK):
            raise BadInput(
                f"{state} may not be read; run this as the coordinator's account or root"
            )
        raise BadInput(
            f"{state} holds no cluster; start the coordinator, or name its folder with --state-dir"
        )
    try:
        with contextlib.closing(state_folder.open_store(state)) as database:
            yield database
    except store.StoreError as error:
        raise BadInput(str(error)) from error


def _lifetime(expires: str) -> float | None:
    try:
        seconds = parse_duration(expires)
    except ValueError as error:
        raise BadInput(f"--expires: {error}") from error
    return None if seconds == math.inf else seconds


def _moment(seconds: float | None) -> str:
    return "never" if seconds is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
