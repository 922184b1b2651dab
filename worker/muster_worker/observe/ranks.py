"""One observation of each rank, from the shim's events, the heartbeats and /proc."""

import asyncio
import collections
import contextlib
import mmap
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from muster_proto import watch_pb2
from muster_proto.finding_pb2 import Stack
from muster_proto.util import text
from muster_proto.watch_pb2 import (
    BlindSpot,
    Exit,
    Heartbeat,
    LostOutput,
    OverMemory,
    RankObservation,
)
from muster_worker.observe import dumps
from muster_worker.observe.activity import ActivityMeter
from muster_worker.observe.clock import RunningClock
from muster_worker.observe.heartbeats import (
    Heartbeats,
    Reporter,
    has_rival_worlds,
    speakers,
    without_outsiders,
)
from muster_worker.observe.oom import OomCounter
from muster_worker.sentinel.muster_sentinel import WANT_STACKS
from muster_worker.shim.messages import Ended, Event
from muster_worker.shim.processes import Tree, is_alive, read_proc, stat_fields

TREE_AGE_S = 1.0
SILENT_S = 1.5
SKIPPED_BEAT_S = 0.4
# A rank that has loaded torch and still has no heartbeat after this long never will.
CHECK_IN_S = 1.0
# A helper's world may be complete a moment before the job's own, which is not worth a warning.
RIVAL_WORLDS_S = 5.0
MAX_CHILD_DUMPS = 4

_STATES = {b"T": watch_pb2.PROCESS_STATE_STOPPED, b"t": watch_pb2.PROCESS_STATE_TRACED}


@dataclass
class _Launched:
    """A process that torchrun started."""

    pid: int
    code: int | None = None
    exited_at: float | None = None


class RankObserver:
    def __init__(self, work: Path, shim_pid: int, *, alone: bool = True) -> None:
        """Only on a node that is `alone` must every rank of the world be here."""
        self._alone = alone
        self._work, self._shim_pid = work, shim_pid
        self._clock, self._oom, self._heartbeats = RunningClock(), OomCounter(), Heartbeats(work)
        self._tree, self._tree_at = Tree(), -TREE_AGE_S
        self._launched: dict[int, _Launched] = {}
        self._meters: dict[int, ActivityMeter] = collections.defaultdict(ActivityMeter)
        self._thread_meters: dict[int, ActivityMeter] = collections.defaultdict(ActivityMeter)
        self._progress: dict[int, tuple[int, int]] = {}
        self._torch_since: dict[int, float] = {}
        self._dumps: dict[int, list[Stack]] = {}
        self._stopping_at: float | None = None
        # The reporters that had exited by then.
        self._gone_before_stop: set[int] = set()
        self._oom_kills = 0
        # Which launched rank turned out to start the real ones, as a script with mp.spawn does.
        self._spawner: int | None = None
        self._last_unrivalled = 0.0

    @property
    def is_stopping(self) -> bool:
        return self._stopping_at is not None

    @property
    def reporters(self) -> Iterable[Reporter]:
        return self._heartbeats.reporters.values()

    def note(self, events: Iterable[Event]) -> None:
        for event in events:
            if event["event"] == "started":
                self._launched[event["rank"]] = _Launched(event["pid"])
            elif event["event"] == "exited" and (launched := self._launched.get(event["rank"])):
                launched.code, launched.exited_at = event["code"], event["at"]
            elif event["event"] == "stopping":
                self._stopping_at, self._gone_before_stop = event["at"], set(event["gone"])

    def sample(self) -> list[RankObservation]:
        now = self._clock.advance(time.monotonic())
        kills = self._oom.recent_kills(now)
        self._oom_kills = max(kills, self._oom_kills) if self._stopping_at else kills
        if self._heartbeats.newcomers():
            self._tree_at = -TREE_AGE_S
            self._heartbeats.read(now, set(self._below(self._shim_pid, now)))
        else:
            self._heartbeats.read(now, ())
        launched = {rank: own.pid for rank, own in self._launched.items()}
        reporters = without_outsiders(
            self._heartbeats.reporters.values(), launched, alone=self._alone
        )
        speaking = speakers(reporters, launched)
        if len(self._launched) == 1 < len(speaking):
            [(number, own)] = self._launched.items()
            if all(reporter.pid != own.pid for reporter in speaking.values()):
                self._spawner, self._launched = number, {}
        live = [reporter.beat for reporter in speaking.values() if reporter.gone_at is None]
        expected = range(
            min(max((beat.world_size for beat in live), default=0), 4096 * self._alone)
        )
        numbers = sorted({*self._launched, *speaking, *expected})
        ranks = [self._observe(number, speaking, now) for number in numbers]
        if not has_rival_worlds(reporters):
            self._last_unrivalled = now
            return ranks
        for rank in ranks:
            rank.heartbeat.still = False
            if now - self._last_unrivalled >= RIVAL_WORLDS_S:
                rank.heartbeat.blind_spots.add(kind=BlindSpot.KIND_RIVAL_WORLDS)
        return ranks

    async def sample_with_stacks(self) -> list[RankObservation]:
        """For someone who asks. The signal can cut a native sleep short, so it is a last resort."""
        with contextlib.suppress(OSError):
            (self._work / WANT_STACKS).touch(exist_ok=False)  # which follows no link
        await asyncio.sleep(0.6)  # two of the sentinel's ticks
        ranks = self.sample()
        with contextlib.suppress(OSError):
            (self._work / WANT_STACKS).unlink()
        silent = [
            r
            for r in ranks
            if r.silent_s >= SILENT_S and r.state == watch_pb2.PROCESS_STATE_RUNNING
        ]
        for rank, stacks in zip(
            silent, await asyncio.gather(*map(self._dump, silent)), strict=True
        ):
            rank.dumps.extend(stacks)
        return ranks

    async def dump_before_kill(self, numbers: Iterable[int]) -> list[RankObservation]:
        wanted = set(numbers)
        ranks = [
            rank for rank in self.sample() if rank.rank in wanted and rank.HasField("heartbeat")
        ]
        stacks = await asyncio.gather(*map(self._dump, ranks))
        self._dumps = dict(zip((rank.rank for rank in ranks), stacks, strict=True))
        return self.sample()

    def conclude(self, end: Ended) -> tuple[list[RankObservation], Exit]:
        tails = {int(rank): text.printable(tail) for rank, tail in end.get("tails", {}).items()}
        ranks = self.sample()
        if self._spawner is not None:
            tails[-1] = tails.pop(self._spawner, "")
        for rank in ranks:
            rank.output_tail = tails.get(rank.rank, "")
            # Children write to their rank's file too, and it may have outlived their crash.
            crash = dumps.crash_stack(self._work, rank.pid)
            if crash and not rank.heartbeat.HasField("finished_at"):
                rank.dumps.append(crash)
        return ranks, Exit(
            code=end.get("code"),
            error=text.printable(end.get("error", "")),
            output_tail=tails.get(-1, ""),
            oom_kills=self._oom_kills,
            over_memory=OverMemory(**over) if (over := end.get("over_memory")) else None,
            lost=end.get("lost", False),
            unkillable_pids=end.get("survivors", ()),
            lost_output=[
                LostOutput(
                    path=text.printable(lost["path"]), bytes=lost["bytes"], reason=lost["reason"]
                )
                for lost in end.get("lost_output", ())
            ],
        )

    def _observe(self, number: int, speaking: dict[int, Reporter], now: float) -> RankObservation:
        launched, reporter = self._launched.get(number), speaking.get(number)
        rank = RankObservation(rank=number, dumps=self._dumps.get(number, ()))
        rank.pid = reporter.pid if reporter else launched.pid if launched else 0
        if reporter:
            rank.heartbeat.CopyFrom(reporter.beat)
            rank.silent_s = now - reporter.heard_at
        speaks = reporter is not None and reporter.gone_at is None
        if not speaks and (launched.code is not None if launched else reporter is not None):
            self._describe_exit(rank, launched, reporter)
            return rank
        if reporter and not speaks and launched and reporter.pid != launched.pid:
            # Its program has ended, and the wrapper goes on to something else.
            rank.heartbeat.CopyFrom(Heartbeat(torch=reporter.beat.torch))
        stat = stat_fields(rank.pid)
        rank.state = _STATES.get(b"".join(stat[:1]), watch_pb2.PROCESS_STATE_RUNNING)
        rank.resident_bytes = int(b"".join(stat[21:22]) or 0) * mmap.PAGESIZE

        meter, progress = self._meters[number], (rank.pid, rank.heartbeat.progress)
        # A rank whose collectives go on gives no stack, and skips every other beat.
        going_on = speaks and not rank.heartbeat.stack and rank.silent_s < SKIPPED_BEAT_S
        if self._progress.get(number) != progress or going_on:
            self._progress[number] = progress
            meter.reset(now)
            return rank
        family = self._family(rank, launched, speaking, now)
        if speaks and rank.silent_s < SILENT_S:
            meter.sample(now, family, rank.pid, rank.heartbeat)
        elif speaks:
            meter.sample(
                now, family, rank.pid, Heartbeat(sentinel_thread=rank.heartbeat.sentinel_thread)
            )
        else:
            meter.sample(now, family, None, Heartbeat(awaits_children=True))
        rank.idle_s, rank.main_quiet_s = meter.idle_s(now), meter.main_quiet_s(now)
        rank.threads_idle_s = self._thread_meters[number].threads_idle_s(
            now, rank.pid, rank.heartbeat.working_threads
        )
        if launched and not reporter:
            rank.has_torch = self._has_torch(number, family, now)
        return rank

    def _describe_exit(
        self, rank: RankObservation, launched: _Launched | None, reporter: Reporter | None
    ) -> None:
        rank.state, rank.has_torch = watch_pb2.PROCESS_STATE_EXITED, rank.rank in self._torch_since
        if launched and launched.code is not None and launched.exited_at:
            rank.exit_code, rank.exited_at = launched.code, launched.exited_at
        if self._stopping_at is None:
            return
        if launched:
            outlived = rank.exited_at > self._stopping_at
        else:
            outlived = rank.pid not in self._gone_before_stop
        if outlived and 0 < rank.heartbeat.finished_at < self._stopping_at:
            if rank.exit_code < 0:
                rank.ClearField("exit_code")  # it was killed on its way out
        elif outlived:
            rank.stopped_by_muster = True

    def _family(
        self,
        rank: RankObservation,
        launched: _Launched | None,
        speaking: dict[int, Reporter],
        now: float,
    ) -> list[int]:
        """The rank's processes. One that has not shown itself could be any unclaimed one."""
        root = launched.pid if launched else rank.pid or self._shim_pid
        family = {root, rank.pid, *self._below(root, now)} - {0, self._shim_pid}
        for number, other in speaking.items():
            if number != rank.rank and other.pid in family and other.gone_at is None:
                theirs = {other.pid, *self._below(other.pid, now)}
                family -= {other.pid} if rank.pid in theirs else theirs
        return sorted(family)

    def _below(self, pid: int, now: float) -> list[int]:
        if now - self._tree_at >= TREE_AGE_S:
            self._tree.refresh()
            self._tree_at = now
        return self._tree.below(pid)

    def _has_torch(self, number: int, family: list[int], now: float) -> bool:
        unknown = number not in self._torch_since
        if unknown and any(b"/libtorch" in read_proc(f"/proc/{pid}/maps") for pid in family[:16]):
            self._torch_since[number] = now
        return now - self._torch_since.get(number, now) >= CHECK_IN_S

    async def _dump(self, rank: RankObservation) -> list[Stack]:
        stacks: list[Stack] = []
        if rank.state == watch_pb2.PROCESS_STATE_EXITED:
            return stacks  # its pid may be someone else's by now
        stopped = rank.state == watch_pb2.PROCESS_STATE_STOPPED
        if rank.silent_s >= SILENT_S or stopped:
            frames = await dumps.request_stack(self._work, rank.pid, rank.pid, resume=stopped)
            stacks.append(Stack(label="main thread", frames=frames))
        if rank.heartbeat.awaits_children:
            loading = rank.heartbeat.awaited_processes
            below = self._tree.refresh().below(rank.pid)
            children = [pid for pid in below if is_alive(pid) and (not loading or pid in loading)]
            found = []
            for child in children[: 8 * MAX_CHILD_DUMPS]:
                frames = await dumps.request_stack(self._work, rank.pid, child, resume=False)
                # A loader worker that waits for its next index is not the stuck one.
                if frames and not any(
                    frame.function in ("_poll", "main") and "/multiprocessing/" in frame.file
                    for frame in frames[-3:]
                ):
                    found.append(
                        Stack(
                            label="its loader worker" if loading else "its child process",
                            frames=frames,
                        )
                    )
                if len(found) == MAX_CHILD_DUMPS:
                    break
            stacks += found
        return [stack for stack in stacks if stack.frames]
