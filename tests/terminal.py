"""A user at a real terminal, who runs `muster shell` in it."""

import contextlib
import fcntl
import os
import re
import struct
import termios

from harness import wait_for

# For the user's own process, so that Ctrl-C and a change of size reach it as signals.
_LOGIN = "setsid", "--ctty"


class Terminal:
    def __init__(self, muster, *arguments, env=None, prefix=()):
        self._master, self._slave = os.openpty()
        os.set_blocking(self._master, False)
        self.resize(24, 80)
        self.settings = termios.tcgetattr(self._slave)
        self._unread = ""
        self.process = muster.start(
            "shell",
            *arguments,
            env={"SHELL": "/bin/bash", "TERM": "vt100", "HOME": str(muster.folder)} | (env or {}),
            prefix=(*_LOGIN, *prefix),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
        ).process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """The next match on the screen. Whatever comes before it is passed over."""

        def look():
            ended = self.process.poll() is not None
            self._read()
            match = re.search(pattern, self._unread)
            assert match or not ended, f"no {pattern} in {self._unread}"
            return match

        match = wait_for(look, pattern)
        self._unread = self._unread[match.end() :]
        return match

    def ask(self, words):
        """What the shell makes of them."""
        self.type(f'echo "<""<{words}>"">"\r')
        return self.expect("<<(.*)>>")[1]

    def wait_until_open(self):
        wait_for(lambda: self._read() or self.is_raw or self.process.poll() is not None, "a shell")
        assert self.is_raw, self._unread

    @property
    def is_raw(self):
        return termios.tcgetattr(self._slave) != self.settings

    def exit_code(self):
        wait_for(lambda: self._read() or self.process.poll() is not None, "the shell to end")
        assert not self.is_raw
        return self.process.returncode

    def _read(self):
        with contextlib.suppress(BlockingIOError):
            for _ in range(100):
                self._unread += os.read(self._master, 1 << 16).decode(errors="replace")
