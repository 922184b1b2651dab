"""What the two daemons share: a locked state folder, a log, signals, and systemd's protocol."""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import socket
from pathlib import Path

from muster.errors import BadInput
from muster_proto.util.text import one_line, printable

log = logging.getLogger("muster")


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def formatMessage(self, record: logging.LogRecord) -> str:
        return one_line(super().formatMessage(record))


def start_logging() -> None:
    handler = logging.StreamHandler()
    # The journal adds the time itself.
    handler.setFormatter(
        _Plain("%(message)s" if "JOURNAL_STREAM" in os.environ else "%(asctime)s %(message)s")
    )
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def make_folder(folder: Path, mode: int) -> None:
    """It writes nothing if all is well, so that a daemon can start on a read-only disk."""
    folder.mkdir(exist_ok=True)
    if folder.stat().st_mode & 0o777 != mode:
        folder.chmod(mode)


def take_state_folder(state: Path, mode: int, daemon: str) -> Path:
    """Make it if need be, and hold its lock until this process ends."""
    try:
        state.mkdir(parents=True, exist_ok=True)
        if state.stat().st_uid != os.geteuid():
            raise BadInput(f"{state} belongs to another account, and must be the {daemon}'s own")
        make_folder(state, mode)
        fcntl.flock(
            os.open(state / "lock", os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise BadInput(f"another Muster daemon is using {state}") from None
    except OSError as error:
        raise BadInput(f"cannot use {state}: {error.strerror}") from error
    return state.resolve()


async def serve_until_stopped(*tasks: "asyncio.Task[None]") -> None:
    """Tell systemd that the service is ready, and return on SIGTERM. A task's failure is raised."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # Taken out of the environment, which probes inherit.
    address = os.environ.pop("NOTIFY_SOCKET", "")
    period_s = int(os.environ.pop("WATCHDOG_USEC", "") or 60e6) / 3e6
    stopping = asyncio.create_task(stop.wait())
    _notify(address, "READY=1")
    try:
        # From the loop itself, so that a blocked loop trips the watchdog.
        while not (
            await asyncio.wait([stopping, *tasks], timeout=period_s, return_when="FIRST_COMPLETED")
        )[0]:
            _notify(address, "WATCHDOG=1")
        _notify(address, "STOPPING=1")
        for task in tasks:
            if task.done():
                task.result()
    finally:
        for each in (stopping, *tasks):
            each.cancel()
        await asyncio.wait(tasks)


def _notify(address: str, message: str) -> None:
    if address:
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)
