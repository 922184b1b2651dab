"""A `muster dashboard` process, and a client of it with no browser."""

import contextlib
import http.client
import json
import re
import ssl
import urllib.parse

from harness import LIMIT_S, wait_for


@contextlib.contextmanager
def serving(muster, *options, env=None):
    """Gives the URL that it printed."""
    server = muster.start("dashboard", "--listen", "127.0.0.1:0", *options, env=env)
    try:
        wait_for(lambda: server.out.endswith("\n") or server.process.poll(), "the URL")
        (url,) = server.out.splitlines() or [server.err]
        yield url
    finally:
        server.process.terminate()
        assert server.result().code == 0 and "Traceback" not in server.err, server.err


class Visitor:
    """It keeps its cookie, and follows no redirect."""

    def __init__(self, url, certificate=None):
        self._url, self._certificate, self.cookie = urllib.parse.urlsplit(url), certificate, ""

    def ask(self, path, form=None, **headers):
        """The answer, with its `text`."""
        with contextlib.closing(self._send(path, form, headers)) as connection:
            answer = connection.getresponse()
            answer.text = answer.read().decode()
        self.cookie = answer.getheader("Set-Cookie", self.cookie).partition(";")[0]
        return answer

    def enter(self):
        return self.ask(f"/?{self._url.query}")

    def act(self, path, key_from="/", **form):
        key = re.search(r'name="key" value="(.*?)"', self.ask(key_from).text)[1]
        return self.ask(path, form | {"key": key})

    def follow(self, path):
        """The page's content after each event, as live.js puts it together."""
        lines, accept = [], {"Accept": "text/event-stream"}
        with contextlib.closing(self._send(path, None, accept)) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: "):
                    changes = json.loads(line[6:]).get("changes", [[0, len(lines)]])
                    runs = ([c] if isinstance(c, str) else lines[c[0] : c[1]] for c in changes)
                    lines = [one for run in runs for one in run]
                    yield "\n".join(lines)

    def _send(self, path, form, headers):
        place = self._url.hostname, self._url.port
        if self._certificate:
            trust = ssl.create_default_context(cadata=self._certificate)
            trust.check_hostname = False
            connection = http.client.HTTPSConnection(*place, timeout=LIMIT_S, context=trust)
        else:
            connection = http.client.HTTPConnection(*place, timeout=LIMIT_S)
        body = None if form is None else urllib.parse.urlencode(form)
        connection.request(
            "POST" if body is not None else "GET", path, body, {"Cookie": self.cookie} | headers
        )
        return connection
