import asyncio
import socket
import ssl
import urllib.parse
from pathlib import Path

import click
import uvicorn

from muster.console.output import say, show
from muster.dashboard.app import Dashboard
from muster.dashboard.sessions import OnePerson, WholeLab
from muster.dashboard.site import Site, is_loopback
from muster.errors import BadInput
from muster.live.lab import Lab
from muster.runs import lookup
from muster.runtime import daemons
from muster_proto.rpc.tokens import split_address

HOST, PORT = "127.0.0.1", 7471
# For open pages to let go.
CLOSING_S = 3


@click.command()
@click.option(
    "--listen", metavar="HOST:PORT", help=f"Default: {HOST}:{PORT}, or any port if that is taken."
)
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    help="Serve a whole lab: each person signs in with their own token for this coordinator.",
)
@click.option("--url", metavar="URL", help="What people type, as behind a proxy.")
@click.option("--tls-cert", type=Path, metavar="FILE", help="Serve HTTPS with this PEM chain.")
@click.option("--tls-key", type=Path, metavar="FILE", help="Its key, if that is in another file.")
def dashboard(
    listen: str | None,
    coordinator: str | None,
    url: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
) -> None:
    """Watch GPUs, jobs and logs in a browser. It prints the URL that opens it."""
    try:
        place = listen or f"{HOST}:{PORT}"
        host, port = split_address(f"0.0.0.0{place}" if place.startswith(":") else place)
        if coordinator:
            split_address(coordinator)
        public = _origin(url) if url else ""
    except ValueError as error:
        raise BadInput(str(error)) from error
    _check_tls(tls_cert, tls_key)
    exposed = not (is_loopback(host) or tls_cert or public.startswith("https:"))
    if coordinator and (exposed or (public.startswith("http:") and not _is_local(public))):
        raise BadInput(
            "tokens would cross the network unencrypted; give --tls-cert, or the https --url of a "
            "proxy in front"
        )
    people = WholeLab(coordinator) if coordinator else OnePerson(Lab(lookup.cluster()))
    listener = _listen(host, port, or_any=not (listen or coordinator or url))
    site = Site(host, listener.getsockname()[1], bool(tls_cert), public)
    served = Dashboard(site, people)
    config = uvicorn.Config(
        served.app(),
        ssl_certfile=tls_cert,
        ssl_keyfile=tls_key,
        log_level="error",  # an access log would hold the secret
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=CLOSING_S,
    )
    if exposed:
        say("anyone on the network can read this connection; `ssh -L` or --tls-cert is safer")
    secret = f"?token={people.session.key}" if isinstance(people, OnePerson) else ""
    asyncio.run(_serve(uvicorn.Server(config), listener, served, f"{site.url}/{secret}"))


async def _serve(
    server: uvicorn.Server, listener: socket.socket, served: Dashboard, url: str
) -> None:
    serving = asyncio.create_task(server.serve([listener]))

    async def until_it_fails() -> None:
        await asyncio.shield(serving)

    # uvicorn takes the signals as it starts, and they are taken back after that.
    while not (server.started or serving.done()):
        await asyncio.sleep(0.01)
    try:
        show([url])
        await daemons.serve_until_stopped(asyncio.create_task(until_it_fails()))
    finally:
        served.closing = server.should_exit = True
        await serving


def _origin(url: str) -> str:
    """As a browser writes it. Raises ValueError."""
    parts = urllib.parse.urlsplit(url)
    usual = {"http": 80, "https": 443}.get(parts.scheme)
    if not (usual and parts.hostname) or parts.path.strip("/") or parts.query or parts.username:
        raise ValueError(f"--url: '{url}' is not a site alone, such as https://muster.example.org")
    authority = parts.netloc.rpartition(":")[0] if parts.port == usual else parts.netloc
    return f"{parts.scheme}://{authority.lower()}"


def _is_local(url: str) -> bool:
    return is_loopback(urllib.parse.urlsplit(url).hostname or "")


def _check_tls(certificate: Path | None, key: Path | None) -> None:
    if key and not certificate:
        raise BadInput("--tls-key needs --tls-cert")
    try:
        if certificate:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = " and ".join(str(file) for file in (certificate, key) if file)
        why = "it takes a certificate and its unencrypted key, as PEM"
        raise BadInput(
            f"cannot use {files}: {why if isinstance(error, ssl.SSLError) else error.strerror}"
        ) from error


def _listen(host: str, port: int, *, or_any: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if or_any:  # another account's dashboard is there
            return _listen(host, 0, or_any=False)
        raise BadInput(f"cannot listen on {host}:{port}: {error.strerror}") from error
