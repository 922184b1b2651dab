import asyncio
import math
import os
from pathlib import Path

import click

from muster.errors import BadInput
from muster.runtime import daemons
from muster.spec import notify as notify_option
from muster.spec.options import parse_duration
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.server import daemon
from muster_coordinator.state.cluster import NODE_TIMEOUT_S
from muster_coordinator.storage.store import StoreError
from muster_proto.rpc.tokens import split_address

# Workers report each second.
SHORTEST_NODE_TIMEOUT_S = 3


@click.command()
@click.option("--state-dir", type=Path, required=True, metavar="DIR", help="On local disk.")
@click.option("--listen", default="0.0.0.0:7470", show_default=True, metavar="HOST:PORT")
@click.option(
    "--advertise",
    multiple=True,
    metavar="HOST:PORT",
    help="The address that tokens hold, if not this host's own.",
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, without TLS.")
@click.option(
    "--node-timeout",
    default=f"{NODE_TIMEOUT_S:.0f}s",
    show_default=True,
    metavar="TIME",
    help="The silence after which a node is down.",
)
@click.option(
    "--login-expires",
    default="off",
    show_default=True,
    metavar="TIME",
    help="How long a token from `muster login` holds.",
)
@click.option(
    "--notify-allow",
    multiple=True,
    metavar="SERVICE",
    help="Let users' notices go here, as in slack or ntfys://HOST[:PORT]. May be repeated. "
    "Default: nowhere.",
)
@click.option(
    "--notify",
    multiple=True,
    envvar="MUSTER_ADMIN_NOTIFY",
    show_envvar=True,
    metavar="URL",
    help="Tell this Apprise URL of lost nodes and quarantined GPUs. May be repeated.",
)
def coordinator(
    state_dir: Path,
    listen: str,
    advertise: tuple[str, ...],
    metrics: str | None,
    node_timeout: str,
    login_expires: str,
    notify_allow: tuple[str, ...],
    notify: tuple[str, ...],
) -> None:
    """Run a cluster's coordinator. Its first start sets itself up."""
    notify_option.hide_from_process_list(notify)
    try:
        urls = [url for url in notify_option.parse_urls(notify) if url != notify_option.OFF]
    except ValueError as error:
        raise BadInput(f"--notify: {error}") from error
    try:
        allowed = AllowList(notify_allow)
    except ValueError as error:
        raise BadInput(f"--notify-allow: {error}") from error
    try:
        host, port = split_address(f"0.0.0.0{listen}" if listen.startswith(":") else listen)
        for address in advertise:
            split_address(address)
        metrics_at, timeout_s = (
            split_address(metrics) if metrics else None,
            parse_duration(node_timeout),
        )
        login_s = parse_duration(login_expires)
    except ValueError as error:
        raise BadInput(str(error)) from error
    if timeout_s < SHORTEST_NODE_TIMEOUT_S:
        raise BadInput(f"--node-timeout must be at least {SHORTEST_NODE_TIMEOUT_S} s")
    if login_s < 1:
        raise BadInput("--login-expires must be at least 1 s, or off")
    lasts_s = None if login_s == math.inf else login_s
    state = daemons.take_state_folder(state_dir, 0o700, "coordinator")
    os.umask(0o077)
    daemons.start_logging()

    async def serve() -> None:
        async with daemon.serving(
            daemon.Options(
                state, host, port, advertise, metrics_at, timeout_s, allowed, urls, lasts_s
            )
        ) as clock:
            await daemons.serve_until_stopped(clock)

    try:
        asyncio.run(serve())
    except (OSError, StoreError) as error:
        raise BadInput(getattr(error, "strerror", None) or str(error)) from error
