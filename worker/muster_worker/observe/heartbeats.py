"""The heartbeat files of one attempt, and which process speaks for which rank."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import json_format

from muster_proto.watch_pb2 import Heartbeat
from muster_worker.sentinel.muster_sentinel import record
from muster_worker.shim.processes import is_alive

MAX_PROCESSES = 1024
MAX_RANK = 1 << 20


@dataclass
class Reporter:
    """A process whose sentinel is awake."""

    pid: int
    first_seen: float
    heard_at: float
    beat: Heartbeat = field(default_factory=lambda: Heartbeat(rank=-1))
    number: int = 0
    payload: bytes = b""
    # When it was found to have exited.
    gone_at: float | None = None


class Heartbeats:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.reporters: dict[int, Reporter] = {}

    def newcomers(self) -> set[int]:
        return set(record.pids_in(str(self._folder))) - set(self.reporters)

    def read(self, now: float, family: Collection[int]) -> None:
        """`family` is the job's processes. A file named for any other live one is a lie."""
        for pid in sorted(self.newcomers()):
            if pid in family or not is_alive(pid):
                self.reporters[pid] = Reporter(pid, now, now)
        for reporter in self.reporters.values():
            if reporter.gone_at is None:
                reporter.gone_at = None if is_alive(reporter.pid) else now
                self._read(reporter, now)
        gone = [
            reporter.pid for reporter in self.reporters.values() if reporter.gone_at is not None
        ]
        for pid in gone[: max(len(self.reporters) - MAX_PROCESSES, 0)]:
            del self.reporters[pid]
            for suffix in (record.SUFFIX, record.DUMP_SUFFIX, record.MEASURES_SUFFIX):
                (self._folder / f"{pid}{suffix}").unlink(missing_ok=True)

    def _read(self, reporter: Reporter, now: float) -> None:
        number, payload = record.read(f"{self._folder}/{reporter.pid}{record.SUFFIX}") or (0, b"")
        if not payload or number == reporter.number:
            return
        if payload != reporter.payload:
            try:
                beat = json_format.ParseDict(
                    json.loads(payload), Heartbeat(), ignore_unknown_fields=True
                )
            except (ValueError, TypeError, RecursionError, json_format.ParseError):
                return
            if beat.rank > MAX_RANK or beat.world_size > MAX_RANK:
                return
            reporter.beat, reporter.payload = beat, payload
        reporter.number, reporter.heard_at = number, now


def without_outsiders(
    reporters: Collection[Reporter], launched: Mapping[int, int], *, alone: bool
) -> Collection[Reporter]:
    """Once torchrun's own ranks make up the world, any other belongs to a helper or a server."""
    own = [r for r in reporters if r.beat.joined and launched.get(r.beat.rank) == r.pid]
    # On one node, a rank with a larger world may start the others itself, as Lightning's does.
    whole = all(r.beat.world_size == len(launched) or not alone for r in own)
    return own if whole and 0 < len(own) == len(launched) else reporters


def speakers(reporters: Collection[Reporter], launched: Mapping[int, int]) -> dict[int, Reporter]:
    """Each rank's reporter. A rank may have several: a wrapper, a helper, an earlier program."""
    joined = [r for r in reporters if r.beat.joining]
    world = max([*(r.beat.world_size for r in joined), *(rank + 1 for rank in launched)], default=0)
    newest_start = min((r.first_seen for r in joined if r.gone_at is None), default=0.0)

    def counts(reporter: Reporter) -> bool:
        beat = reporter.beat
        alone = beat.joining and beat.world_size == 1 < world  # a helper with a group of its own
        superseded = reporter.gone_at is not None and reporter.gone_at < newest_start
        return 0 <= beat.rank < (world or MAX_RANK) and not alone and not superseded

    def merit(reporter: Reporter) -> tuple[bool, bool, bool, float]:
        alive, own = reporter.gone_at is None, reporter.pid == launched.get(reporter.beat.rank)
        # Of the living, the outermost; of the dead, the last.
        age = -reporter.first_seen if reporter.gone_at is None else reporter.gone_at
        return alive, reporter.beat.joining, own, age

    def number(beat: Heartbeat) -> int:
        # A local rank given as the rank never joins, and would be taken for one of node 0's.
        local = not beat.joined and beat.rank < len(launched) <= min(launched, default=0)
        return beat.rank + min(launched) if local else beat.rank

    return {number(r.beat): r for r in sorted(filter(counts, reporters), key=merit)}


def has_rival_worlds(reporters: Collection[Reporter]) -> bool:
    """Whether several jobs run side by side, so that nobody knows whose peer a rank is."""
    live = [r.beat for r in reporters if r.gone_at is None and r.beat.joining and not r.beat.left]
    ranks = [beat.rank for beat in live if beat.world_size > 1]
    return len(ranks) > len(set(ranks))
