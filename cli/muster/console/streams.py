"""Standard output and error, on which no write fails with a traceback or is lost unseen."""

import io
import os
import select
import sys
from typing import Any

from muster.errors import CannotWrite


def write(fd: int, data: bytes) -> None:
    """All of it, at once. Raises CannotWrite."""
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # another program has made the shared pipe or terminal so
            select.select([], [fd], [])
        except OSError as error:
            raise CannotWrite("output" if fd == 1 else "error", error) from error


class _Stream(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            write(self.fileno(), data)
        except CannotWrite:
            # A message has nowhere else to go, and its loss must not stop a job's teardown.
            if self.fileno() != 2:
                raise
        return len(data)


def install() -> None:
    """Unbuffered, since Python ends with code 120 if a buffer cannot be emptied."""
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        if old is None:  # it was closed, and the next socket would get its number
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
        raw = _Stream(fd, "w", closefd=False)
        encoding = old and old.encoding
        setattr(sys, name, io.TextIOWrapper(raw, encoding, "replace", write_through=True))
