"""Whether a rank is doing anything.

No one counter tells. Activity is real CPU or bulk I/O in any thread or child. In the main thread,
and in whatever it waits for, any I/O counts, and so do more than one wake-up a second and being
blocked on storage, a socket or an output that nobody reads. A metrics thread's chatter is none
of these.
"""

import collections
import glob
import os
import re
from collections.abc import Sequence

from muster_proto.watch_pb2 import Call, Heartbeat
from muster_worker.shim.processes import read_proc, stat_fields

WINDOW_S = 2.0
REAL_CPU_CORES = 0.05
BULK_BYTES_PER_S = 64 << 10
WAKE_UPS_PER_S = 1.0

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_BLOCKED_ON_IO = re.compile(
    rb"sock|sk_|tcp_|inet_|unix_stream|unix_wait|wait_woken|pipe_write|tty|nfs|rpc_wait|fuse|request_wait"
)

# The kind of counter, with the process and the thread that it belongs to.
_Key = tuple[str, int, int]


class ActivityMeter:
    def __init__(self) -> None:
        self._counters: dict[_Key, int] = {}
        self._window: collections.deque[tuple[float, dict[_Key, int]]] = collections.deque()
        self._active_at = self._main_active_at = 0.0
        self._was_runnable = False

    def reset(self, now: float) -> None:
        """The rank is known to be active, so its counters need not be read."""
        self._counters.clear()
        self._window.clear()
        self._active_at = self._main_active_at = now

    def idle_s(self, now: float) -> float:
        return now - self._active_at

    def main_quiet_s(self, now: float) -> float:
        return now - self._main_active_at

    def threads_idle_s(self, now: float, pid: int, threads: Sequence[int]) -> float:
        """Measure only these threads, as if the main one waited for them."""
        if threads:
            self.sample(now, (), pid, Heartbeat(call=Call(), awaited_threads=threads))
        else:
            self.reset(now)
        return self.idle_s(now)

    def sample(self, now: float, family: Sequence[int], main: int | None, beat: Heartbeat) -> None:
        """`family` is every process of the rank, and `main` the one whose heartbeat this is."""
        # Waiting for other ranks has wake-ups and sockets of its own.
        threads = [] if main is None or beat.HasField("call") else [(main, main)]
        threads += [(main, thread) for thread in beat.awaited_threads if main]
        if beat.awaits_autograd and main and not beat.HasField("call"):
            threads += [(main, thread) for thread in _autograd_threads(main)]
        if beat.awaits_children:
            # A loader's workers are known, so a logger's process beside them is not taken for one.
            known = set(beat.awaited_processes).intersection(family)
            threads += [(pid, pid) for pid in known or family if pid != main]

        counters, blocked = _read_counters(family, threads, main, beat.sentinel_thread)
        first = not self._counters
        grown = {
            key: max(value - self._counters.get(key, value), 0) for key, value in counters.items()
        }
        # A process that comes and goes between looks still shows in its parent's totals.
        self._counters = counters
        self._window.append((now, grown))
        while self._window[0][0] <= now - WINDOW_S:
            self._window.popleft()
        totals: collections.Counter[_Key] = collections.Counter()
        for _, earlier in self._window:
            totals.update(earlier)

        def exceeds(kind: str, per_s: float) -> bool:
            """Over the window, and still going now, so that idleness is dated to its true start."""
            return any(k[0] == kind and grown[k] and totals[k] > per_s * WINDOW_S for k in grown)

        def sum_exceeds(kind: str, per_s: float) -> bool:
            keys = [key for key in grown if key[0] == kind]
            return any(grown[k] for k in keys) and sum(totals[k] for k in keys) > per_s * WINDOW_S

        stirring = (
            blocked or beat.in_network_call or exceeds("io", 0) or exceeds("wake", WAKE_UPS_PER_S)
        )
        if first or stirring:
            self._main_active_at = now
        working = sum_exceeds("cpu", REAL_CPU_CORES * _TICKS_PER_S) or sum_exceeds(
            "bulk", BULK_BYTES_PER_S
        )
        starved = any(stat_fields(*thread)[:1] == [b"R"] for thread in threads)
        if first or stirring or working or (starved and self._was_runnable):
            self._active_at = now
        # A runnable thread may get next to no CPU on an overloaded machine.
        self._was_runnable = starved


def _read_counters(
    family: Sequence[int], threads: list[tuple[int, int]], main: int | None, sentinel: int
) -> tuple[dict[_Key, int], bool]:
    counters = {}
    for pid in family:
        if fields := stat_fields(pid):
            counters["cpu", pid, 0] = sum(map(int, fields[11:15]))  # with its finished children's
            counters["bulk", pid, 0] = _io_bytes(f"/proc/{pid}/io")
    if main and sentinel and ("cpu", main, 0) in counters:
        counters["cpu", main, 0] -= sum(map(int, stat_fields(main, sentinel)[11:13]))
        counters["bulk", main, 0] -= _io_bytes(f"/proc/{main}/task/{sentinel}/io")
    blocked = False
    for pid, thread in threads:
        folder = f"/proc/{pid}/task/{thread}"
        switches = re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", read_proc(f"{folder}/status"))
        if switches:
            counters["wake", pid, thread] = int(switches[1])
            counters["io", pid, thread] = _io_bytes(f"{folder}/io")
            on_storage = stat_fields(pid, thread)[:1] == [b"D"]
            blocked |= on_storage or bool(_BLOCKED_ON_IO.search(read_proc(f"{folder}/wchan")))
    return counters, blocked


def _autograd_threads(pid: int) -> list[int]:
    names = glob.glob(f"/proc/{pid}/task/*/comm")
    return [int(name.split("/")[4]) for name in names if read_proc(name).startswith(b"pt_autograd")]


def _io_bytes(path: str) -> int:
    return sum(map(int, re.findall(rb"[rw]char: (\d+)", read_proc(path))))
