"""Which services a cluster's users may name. No error here quotes a user's URL.

A URL is judged twice: here by how it reads, and in the sender by where it really leads.
"""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from muster_coordinator.scheduling.admission import Refused
from muster_proto.specs import notice_service

Destination = tuple[str, int]

# Services whose URLs hold tokens where a host would be, and the hosts that they call.
HOSTED = {
    "discord": ("discord.com",),
    "gchat": ("chat.googleapis.com",),
    "pover": ("api.pushover.net",),
    "slack": ("hooks.slack.com", "slack.com"),
    "tgram": ("api.telegram.org",),
}
# Services whose URLs name a server, and the ports that they call if the URL names none. Only HTTP
# and SMTP are here, which the sender can confine. Nothing that acts on this host is.
_WEB = "apprise", "form", "gotify", "json", "matrix", "mmost", "ntfy", "rocket", "xml"
ON_A_SERVER = {
    **dict.fromkeys(_WEB, (80,)),
    **{f"{name}s": (443,) for name in (*_WEB, "workflow")},
    "mailto": (25,),
    "mailtos": (465, 587),
}
# Apprise has some two hundred, of which several name a file to read or another host.
OPTIONS = (
    "auth", "avatar", "bcc", "botname", "cc", "channel", "footer", "format", "from", "image",
    "mode", "name", "overflow", "pass", "priority", "silent", "sound", "tags", "thread", "to",
    "token", "topic", "user", "+authorization",
)  # fmt: skip


class AllowList:
    def __init__(self, entries: Iterable[str]) -> None:
        """Each is a hosted service's name, or SERVICE://HOST[:PORT]. Raises ValueError."""
        self._entries = dict(map(_entry, entries))

    def destinations(self, url: str) -> set[Destination]:
        """All that may be called for this URL. Raises Refused."""
        if not self._entries:
            raise Refused(
                "this cluster sends no notices until its administrator gives the coordinator "
                "--notify-allow"
            )
        service = notice_service(url)
        try:
            server = _server(url)
        except ValueError:
            server = ""
        # Apprise also reads a webhook as its service shows it, such as https://hooks.slack.com/...
        named = (n for n, hosts in HOSTED.items() if server in (f"https://{h}" for h in hosts))
        allowed = self._entries.get(service if service in HOSTED else next(named, server))
        if allowed is None:
            raise Refused(f"this cluster sends notices only to {', '.join(self._entries)}")
        for option in filter(None, re.split("[&;?]", url.partition("?")[2])):
            if option.partition("=")[0].lower() not in OPTIONS:
                raise Refused(f"on a cluster a URL may have only the options {', '.join(OPTIONS)}")
        return allowed


def _server(url: str) -> str:
    """As SERVICE://HOST[:PORT]. Raises ValueError."""
    parts = urlsplit(url.replace("#", "%23"))
    host = parts.hostname or ""
    port = "" if parts.port is None else f":{parts.port}"
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{port}"


def _entry(entry: str) -> tuple[str, set[Destination]]:
    if (name := entry.lower().removesuffix("://")) in HOSTED:
        return name, {(host, 443) for host in HOSTED[name]}
    match = re.fullmatch(r"(\w+)://([\w.-]+|\[[\da-f:]+\])(?::([1-9]\d{0,4}))?/?", name)
    if not match or match[1] not in ON_A_SERVER or int(match[3] or 0) > 65535:
        raise ValueError(
            f"give one of {', '.join(HOSTED)}; or SERVICE://HOST[:PORT], with no path or password, "
            f"where SERVICE is one of {', '.join(sorted(ON_A_SERVER))}"
        )
    ports = (int(match[3]),) if match[3] else ON_A_SERVER[match[1]]
    return _server(name), {(match[2].strip("[]"), port) for port in ports}
