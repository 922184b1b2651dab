"""Debian's Chromium, driven through its DevTools pipe."""

import base64
import json
import os
import select
import subprocess

from harness import LIMIT_S, wait_for

FLAGS = (
    "--headless",
    "--no-sandbox",  # which root cannot have
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--hide-scrollbars",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
)


class Browser:
    def __init__(self, folder):
        # Chromium reads commands from descriptor 3 and answers on 4.
        launch = 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2'
        with open(folder / "chromium.log", "wb") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", launch, "sh", *FLAGS, f"--user-data-dir={folder}", "about:blank"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"HOME": str(folder)},
            )
        self._received, self._calls, self._tab, self._events = b"", 0, {}, []
        target = self._call("Target.createTarget", url="about:blank")
        self._tab = self._call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self._call(f"{domain}.enable")

    def open(self, path, width=1100, media="screen", scheme="light"):
        """`path` is a file, or a URL."""
        url = path if isinstance(path, str) else path.as_uri()
        self._events.clear()
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._call("Emulation.setEmulatedMedia", media=media, features=features)
        self._leave(lambda: self._call("Page.navigate", url=url))

    def follow(self, selector):
        """Press Enter on a link or a button, and wait for the page that it leads to."""
        self.focus(selector)
        self._leave(lambda: self.press("Enter", "\r"))

    def focus(self, selector):
        self.evaluate(f"document.querySelector({json.dumps(selector)}).focus()")

    def press(self, key, text=None):
        code = {"Enter": 13, "Tab": 9, " ": 32}.get(key, 0)
        event = {"key": key, "windowsVirtualKeyCode": code}
        typed = {} if key == "Tab" else {"text": text or key}
        self._call("Input.dispatchKeyEvent", type="keyDown", **event, **typed)
        self._call("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, words):
        self._call("Input.insertText", text=words)

    def _leave(self, go):
        self.evaluate("window.left = true")
        go()
        loaded = "!window.left && document.readyState"
        wait_for(lambda: self.evaluate(loaded) == "complete", "the page to load")

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.innerText"):
        """The value of `expression` for every element `e` that matches."""
        elements = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{elements}.map(e => {expression})")

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    @property
    def requests(self):
        return [e["request"]["url"] for e in self._heard("Network.requestWillBeSent")]

    @property
    def complaints(self):
        """Such as a blocked script, or a path that cannot be drawn."""
        thrown = [
            str(event["exceptionDetails"]) for event in self._heard("Runtime.exceptionThrown")
        ]
        return [event["entry"]["text"] for event in self._heard("Log.entryAdded")] + thrown

    def screenshot(self, path, top=0, height=None):
        size = self._call("Page.getLayoutMetrics")["cssContentSize"]
        clip = size | {"y": top, "height": min(height or 1e9, size["height"] - top), "scale": 1}
        picture = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(picture["data"]))

    def pdf(self):
        return base64.b64decode(self._call("Page.printToPDF")["data"])

    def close(self):
        self._process.stdin.close()  # at which Chromium ends, with all its processes
        try:
            self._process.wait(LIMIT_S)
        finally:
            self._process.kill()
            self._process.stdout.close()

    def _heard(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def _call(self, method, **params):
        self._calls += 1
        command = {"id": self._calls, "method": method, "params": params} | self._tab
        self._process.stdin.write(json.dumps(command).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._next()).get("id") != self._calls:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _next(self):
        while b"\0" not in self._received:
            assert select.select([self._process.stdout], [], [], LIMIT_S)[0], "Chromium is silent"
            chunk = os.read(self._process.stdout.fileno(), 1 << 20)
            assert chunk, "Chromium has ended; see chromium.log"
            self._received += chunk
        message, _, self._received = self._received.partition(b"\0")
        return json.loads(message)
