"""What the tests' scripts share that needs no torch."""

import os  # noqa: I001
import signal, subprocess, sys, threading, time  # noqa: E401, F401
from pathlib import Path

RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def burn(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def tell(*words):
    """A line in one write, which another rank's cannot cut."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def mark(name):
    """Leave a file for the test, with a line for each call."""
    with open(f"{name}.{RANK}", "a") as file:
        file.write("x\n")


def until(name):
    """Stay active until the test makes a file."""
    while not Path(name).exists():
        time.sleep(0.05)
