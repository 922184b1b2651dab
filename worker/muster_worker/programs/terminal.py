"""Becomes the user's shell or command, on the three streams that come with the order."""

from __future__ import annotations

import fcntl
import os
import shutil
import termios

from .channel import Channel, take_order
from .command import become


def main(channel: Channel) -> int:
    order = take_order(channel)
    for number, fd in enumerate(order["fds"]):
        os.dup2(fd, number)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # for Ctrl-C and job control
    # The node, or the image, may lack the shell that the user has at home.
    shell = shutil.which(os.environ.get("SHELL") or "bash") or shutil.which("bash") or "/bin/sh"
    return become(order["arguments"] or [shell])
