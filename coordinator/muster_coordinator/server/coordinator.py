"""Gives the cluster's state a clock, and wakes the calls that wait for it to change."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from muster_coordinator.auth.credentials import Identity
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.notices.delivery import Courier
from muster_coordinator.notices.job_notices import JobNotices
from muster_coordinator.scheduling.admission import NeverFits, NotFound, OverLimit, Refused, TooMany
from muster_coordinator.server.event_feed import EventFeed
from muster_coordinator.server.profiles import Profiles
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.storage.logs import Logs
from muster_coordinator.storage.store import StoreError
from muster_proto import specs
from muster_proto.job_pb2 import JobInfo
from muster_proto.rpc.channels import grpc

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

TICK_S = 0.25
# A tick looks at every running job. With many, ticks are further apart, to take about this share.
TICK_SHARE, LONGEST_TICK_S = 0.02, 1.0
# How soon a revoked token loses the streams that it has open.
RECHECK_S = 2.0
# Workers try again every second, so a failed write this recent means that writes still fail.
STORE_TROUBLE_S = 3.0

log = logging.getLogger("muster")

_STATUS = {
    NeverFits: grpc.StatusCode.FAILED_PRECONDITION,
    TooMany: grpc.StatusCode.RESOURCE_EXHAUSTED,
    OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    NotFound: grpc.StatusCode.NOT_FOUND,
    Refused: grpc.StatusCode.INVALID_ARGUMENT,
    StoreError: grpc.StatusCode.INTERNAL,
}


class Clock:
    """Unix time that never jumps, so that setting the clock ends no job."""

    def __init__(self) -> None:
        self._epoch = time.time() - time.monotonic()

    def __call__(self) -> float:
        return self._epoch + time.monotonic()


class Coordinator:
    """As it is, it serves a `muster run` on a socket that only the run's user can open."""

    # Scheduling may take this share of the time, however long the queue.
    SCHEDULING_SHARE = math.inf
    # The jobs are looked at this often even if nothing has happened, since time changes things.
    SCHEDULE_ANYWAY_S = TICK_S
    # Few, since the run's user waits for the last notice.
    NOTICE_TRIES, NOTICE_PATIENCE_S = 3, 8.0

    def __init__(
        self, cluster: Cluster, logs: Logs, now: Clock, allowed: AllowList | None = None
    ) -> None:
        self.cluster, self.logs, self.now = cluster, logs, now
        self.store_errors = 0
        self.feed = EventFeed()
        self.profiles = Profiles(cluster, now, self.wake)
        self.courier = Courier(self.NOTICE_TRIES, self.NOTICE_PATIENCE_S)
        self.notices = JobNotices(
            cluster.store,
            self.courier,
            allowed,
            cluster.report,
            lambda job_id, note: cluster.add_note(job_id, note, now()),
        )
        cluster.changes.subscribers += [self.feed.add, lambda _: self.wake("events")]
        cluster.changes.subscribers.append(self.notices.hear)
        self._store_failed_at = self._complained_at = self._schedule_at = self._looked_at = 0.0
        self._wakers: dict[str, set[asyncio.Event]] = {}

    async def caller(self, context: Context, kind: str) -> Identity:
        return Identity(kind, "", admin=True)

    @contextlib.asynccontextmanager
    async def request(self, context: Context) -> AsyncIterator[None]:
        """Turns refusals into statuses, and tells everyone of what the request changed."""
        try:
            yield
        except (Refused, StoreError) as error:
            if isinstance(error, StoreError):
                self.complain(error)
            await context.abort(_STATUS[type(error)], str(error))
        finally:
            self.settle()

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """For work that nobody waits for, and that is tried again anyway."""
        try:
            yield
        except StoreError as error:
            self.complain(error)

    def explain(self, info: JobInfo) -> None:
        self.cluster.explain(info, self.now())
        if self.now() < self._store_failed_at + STORE_TROUBLE_S and not specs.has_ended(info):
            info.activity = "the coordinator cannot write to its disk, so this may be out of date"

    def settle(self) -> None:
        began, changes = self.now(), self.cluster.changes
        if changes.needs_scheduling and began >= self._schedule_at:
            with self.surviving():
                self.cluster.schedule(began)
            self._schedule_at = began + (self.now() - began) / self.SCHEDULING_SHARE
        for prefix, changed in (("job", changes.jobs), ("node", changes.nodes)):
            for name in changed:
                self.wake(f"{prefix} {name}")
            changed.clear()

    def wake(self, topic: str) -> None:
        for event in self._wakers.get(topic, ()):
            event.set()

    async def wakings(self, topic: str, context: Context, kind: str) -> AsyncIterator[None]:
        """Now, after each change, and now and then, for as long as the caller's token holds."""
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        check_at = loop.time() + RECHECK_S
        self._wakers.setdefault(topic, set()).add(event)
        try:
            while True:
                event.clear()
                yield
                timer = loop.call_at(check_at, event.set)
                try:
                    await event.wait()
                finally:
                    timer.cancel()
                if (late_s := loop.time() - check_at) >= 0:
                    # On the call's own beat, or those that one pause held up would stay together.
                    check_at += (late_s // RECHECK_S + 1) * RECHECK_S
                    await self.caller(context, kind)
        finally:
            self._wakers[topic].remove(event)
            if not self._wakers[topic]:
                del self._wakers[topic]

    async def changes(
        self, topic: str, read: Callable[[], T], context: Context, kind: str
    ) -> AsyncIterator[T]:
        """What `read` gives now, and whenever that changes."""
        last: object = self
        async for _ in self.wakings(topic, context, kind):
            if (current := read()) != last:
                yield current
                last = current

    async def keep_time(self) -> None:
        ticked_at, pause_s = self.now(), TICK_S
        while True:
            await asyncio.sleep(pause_s)
            now = self.now()
            if now - ticked_at > 10 * TICK_S:
                self.cluster.excuse(now - ticked_at, now)
            ticked_at = now
            self.tick(now)
            pause_s = min(max((self.now() - now) / TICK_SHARE, TICK_S), LONGEST_TICK_S)
            self.settle()

    def tick(self, now: float) -> None:
        if now - self._looked_at >= self.SCHEDULE_ANYWAY_S:
            self._looked_at, self.cluster.changes.needs_scheduling = now, True
        with self.surviving():
            self.cluster.pass_time(now)
        with self.surviving():
            self.profiles.tick(now)

    def complain(self, error: StoreError) -> None:
        self.store_errors, self._store_failed_at = self.store_errors + 1, self.now()
        if self.now() - self._complained_at > 10:
            self._complained_at = self.now()
            log.error("%s; running jobs go on, and nothing new is recorded", error)


def bearer_of(context: Context) -> str:
    header = next((v for k, v in context.invocation_metadata() or () if k == "authorization"), "")
    return str(header).removeprefix("Bearer ")
