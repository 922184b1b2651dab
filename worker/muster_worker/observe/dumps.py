"""Stacks that faulthandler writes: where no heartbeat can tell, and at a native crash."""

import asyncio
import re
import signal
import time
from pathlib import Path

from muster_proto.finding_pb2 import Frame, Stack
from muster_proto.util import text
from muster_worker.programs.system import signal_main_thread
from muster_worker.sentinel.muster_sentinel import DUMP_SIGNAL, record
from muster_worker.shim.processes import read_proc, send

MAX_BYTES = 1 << 20
ANSWER_S = 0.3

_FRAME = re.compile(r'  File "(.*)", line (\d{1,9}) in (.*)')


def current_thread(dump: str) -> list[Frame]:
    """The stack of the thread that took the signal, outermost first."""
    block = re.split(r"(?m)^(?:Current thread|Stack) .*most recent call first.*\n", dump)[1:2]
    frames = []
    for line in "".join(block).partition("\n\n")[0].splitlines():
        match = _FRAME.fullmatch(text.printable(line))
        if match and "/muster_sentinel/" not in match[1]:
            frames.append(Frame(file=_unescape(match[1]), line=int(match[2]), function=match[3]))
    return frames[::-1]


def _unescape(name: str) -> str:
    """faulthandler writes ASCII only."""
    escape = re.compile(r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})")
    return text.printable(escape.sub(lambda m: chr(int(m[1] or m[2], 16)), name))


def crash_stack(work: Path, pid: int) -> Stack | None:
    dump = record.read_untrusted(f"{work}/{pid}{record.DUMP_SUFFIX}", 0, MAX_BYTES)
    _, fatal, rest = dump.decode(errors="replace").rpartition("Fatal Python error")
    if not fatal:
        return None
    # A native thread has no Python stack; the main thread's is listed last.
    last = re.sub(r"(?s).*\nThread 0x", "Current thread 0x", rest)
    return Stack(label="crash", frames=current_thread(rest) or current_thread(last))


async def request_stack(work: Path, rank_pid: int, pid: int, *, resume: bool) -> list[Frame]:
    """Signal a rank or one of its children, which write to the rank's file, and read the answer."""
    caught = re.search(rb"SigCgt:\s*(\w+)", read_proc(f"/proc/{pid}/status"))
    if not caught or not int(caught[1], 16) >> (DUMP_SIGNAL - 1) & 1:
        return []  # the signal would kill it
    path = f"{work}/{rank_pid}{record.DUMP_SUFFIX}"
    start = len(record.read_untrusted(path, 0, 64 * MAX_BYTES))
    signal_main_thread(pid, DUMP_SIGNAL)
    if resume:
        send([pid], signal.SIGCONT)  # it answers before it runs on
    answer, deadline = b"", time.monotonic() + ANSWER_S
    while time.monotonic() < deadline:
        await asyncio.sleep(0.02)
        answer, earlier = record.read_untrusted(path, start, MAX_BYTES), answer
        if answer and answer == earlier:
            break
    return current_thread(answer.decode(errors="replace"))
