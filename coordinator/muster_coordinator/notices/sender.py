"""The program that tries one notice once. It reads JSON, and answers with its exit code alone.

As a process of its own it can be killed when a service hangs, and its connections can be limited.
Apprise is slow to import and logs parts of URLs, and neither reaches the coordinator this way.
"""

import enum
import json
import os
import signal
import sys
from typing import Any

LIMIT_S = 30


class Outcome(enum.IntEnum):
    SENT = 0
    BROKEN = 1
    MALFORMED = 10
    FORBIDDEN = 11
    UNREACHABLE = 12
    NOT_ACCEPTED = 13
    TIMED_OUT = -signal.SIGALRM


def is_known(url: str) -> bool:
    """Whether Apprise can read it. Nothing is sent."""
    import apprise

    return apprise.Apprise.instantiate(url) is not None


def send(url: str, title: str, body: str, kind: str, only: list[list[Any]] | None) -> Outcome:
    """`only` lists the hosts and ports that may be called, if not all may."""
    import apprise

    reached = False

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal reached
        reached |= event in ("http.client.send", "smtplib.send")
        # HTTP and SMTP look up every destination, even an address, however the URL led there.
        if event == "socket.getaddrinfo" and only is not None:
            host, port = arguments[:2]
            if [str(host).lower(), port] not in only:
                os._exit(Outcome.FORBIDDEN)  # Apprise would swallow an exception

    sys.addaudithook(watch)
    if only is not None:
        # A proxy would hide the destination, and the coordinator's passwords are not the user's.
        os.environ.update(no_proxy="*", NETRC=os.devnull)
    asset = apprise.AppriseAsset(
        app_id="Muster", app_desc="Muster", async_mode=False, http_redirects=only is None
    )
    services = apprise.Apprise(asset=asset)
    if (service := apprise.Apprise.instantiate(url, asset=asset)) is None:
        return Outcome.MALFORMED
    services.add(service)
    if services.notify(body, title, apprise.NotifyType(kind), apprise.NotifyFormat.TEXT):
        return Outcome.SENT
    return Outcome.NOT_ACCEPTED if reached else Outcome.UNREACHABLE


if __name__ == "__main__":
    signal.alarm(LIMIT_S)  # which holds even if the coordinator dies
    sys.exit(send(**json.load(sys.stdin)))
