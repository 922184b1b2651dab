"""A server on loopback that takes Apprise's json:// notices."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import wait_for

SECRET = "s3cret-hook"
HANG = "hang"


class Inbox(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.service = f"json://127.0.0.1:{self.server_port}"
        self.url = f"{self.service}/{SECRET}"
        # The next answers, and then the one for ever: a status, HANG, or an Inbox to redirect to.
        self.answers, self.usual = [], 200
        self.calls, self.taken = 0, []
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def wait(self, count):
        wait_for(lambda: len(self.taken) >= count, f"{count} notices")
        return self.taken[count - 1]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        inbox, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        answer = inbox.answers.pop(0) if inbox.answers else inbox.usual
        inbox.calls += 1
        if answer == HANG:
            inbox.closing.wait()
            return
        if isinstance(answer, Inbox):
            self.send_response(307)
            self.send_header("Location", f"http://127.0.0.1:{answer.server_port}/")
        else:
            if answer == 200:
                inbox.taken.append(json.loads(body))
            self.send_response(answer)
        self.end_headers()

    def log_message(self, *_):
        pass
