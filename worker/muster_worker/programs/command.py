"""Becomes the user's own command, for --exec."""

from __future__ import annotations

import os
import signal
import sys
from typing import TYPE_CHECKING, cast

from .channel import Channel, take_order
from .system import JOB_SIGNALS, unblock_job_signals

if TYPE_CHECKING:
    from .messages import AccessOrder


def main(channel: Channel) -> int:
    order = take_order(channel)
    if order.get("is_question"):
        from .access import answer  # only a service asks

        answer(channel, cast("AccessOrder", order))
        order = take_order(channel)
    if variable := order.get("streams_variable"):
        os.environ[variable] = " ".join(f"{s.st_dev}:{s.st_ino}" for s in map(os.fstat, (1, 2)))
    return become(order["arguments"])


def become(command: list[str]) -> int:
    """Returns only if it cannot be run."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores them, and exec would keep that
    while signal.sigtimedwait(JOB_SIGNALS, 0):
        pass  # they came during preflight, when there was no command to hear them
    unblock_job_signals()
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
