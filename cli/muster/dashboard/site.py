"""Which requests are meant for this dashboard, and the headers of every answer.

A page from elsewhere must not be able to read it or act on it: not by giving its own name this
address (Host), not by calling it (Origin), and not by framing it.
"""

import ipaddress
import socket
import urllib.parse
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from muster_proto.rpc.tokens import join_address

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    # With "no-referrer", browsers would not tell a form's Origin either.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}
_EVERYWHERE = ("0.0.0.0", "::")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


@dataclass(frozen=True)
class Site:
    host: str
    port: int
    tls: bool
    # Scheme and authority, as people type them, if that is not where it listens.
    public: str = ""

    @property
    def url(self) -> str:
        host = socket.gethostname() if self.host in _EVERYWHERE else self.host
        return self.public or f"{self.scheme}://{join_address(host, self.port)}"

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def is_secure(self) -> bool:
        return self.url.startswith("https:")

    def is_named(self, authority: str) -> bool:
        """At any port, which a tunnel may change. No other site can be called by an address."""
        try:
            parts = urllib.parse.urlsplit(f"//{authority}")
        except ValueError:
            return False
        host = parts.hostname or ""
        own = self.host.lower(), urllib.parse.urlsplit(self.url).hostname
        numeric = _address(host) and not is_loopback(self.host)
        return "@" not in authority and bool(host in own or is_loopback(host) or numeric)

    def is_origin(self, origin: str, authority: str) -> bool:
        return origin.lower() in (self.url.lower(), f"{self.scheme}://{authority.lower()}")


class Guard:
    def __init__(self, app: ASGIApp, site: Site) -> None:
        self._app, self._site = app, site

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        asked, app = Headers(scope=scope), self._app
        authority = asked.get("host", "")
        if not self._site.is_named(authority):
            words = "This dashboard does not go by that name. Start it with --url to give it one."
            app = PlainTextResponse(words, 403)
        elif "origin" in asked and not self._site.is_origin(asked["origin"], authority):
            app = PlainTextResponse("This dashboard takes no request from another site.", 403)
        await app(scope, receive, send_with_headers)
