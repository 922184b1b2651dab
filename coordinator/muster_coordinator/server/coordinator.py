"""Gives the cluster's state a clock, and wakes the calls that wait for it to change."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from muster_coordinator.auth import credentials
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.lifecycle.lost_nodes import Beacon
from muster_coordinator.scheduling.admission import NeverFits, NotFound, Refused, TooMany
from muster_coordinator.state.cluster import Cluster
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.storage.logs import Logs
from muster_coordinator.storage.store import StoreError
from muster_proto.rpc.channels import grpc
from muster_proto.util.timeouts import within

Context = grpc.aio.ServicerContext[Any, Any]
T = TypeVar("T")

TICK_S = 0.25
# Scheduling may take this share of the coordinator's time, however long the queue.
SCHEDULING_SHARE = 0.1
# The queue is looked at this often even if nothing has happened, since time alone changes things.
SCHEDULE_ANYWAY_S = 2.0
TIDY_S = 60.0
BEACON_S = 2.0
# How soon a revoked token loses the streams that it has open.
RECHECK_S = 2.0

log = logging.getLogger("muster")

_STATUS = {
    NeverFits: grpc.StatusCode.FAILED_PRECONDITION,
    TooMany: grpc.StatusCode.RESOURCE_EXHAUSTED,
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
    def __init__(self, cluster: Cluster, logs: Logs, now: Clock, *, private: bool) -> None:
        """On a `private` socket, which only its user can open, no call needs a credential."""
        self.cluster, self.logs, self.now, self.private = cluster, logs, now, private
        self.store_errors = 0
        self._complained_at = 0.0
        self._events: weakref.WeakValueDictionary[str, asyncio.Event] = (
            weakref.WeakValueDictionary()
        )
        self._schedule_at = 0.0
        self._calls: dict[str, asyncio.Task[None]] = {}

    async def caller(self, context: Context, kind: str) -> Identity:
        if self.private:
            return Identity(kind, "", admin=True)
        identity = credentials.identify(self.cluster.store, bearer_of(context), time.time())
        if identity is None or identity.kind != kind:
            problem = (
                f"this needs a {kind} token"
                if identity
                else "the token is wrong, expired or revoked"
            )
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, problem)
        return identity

    @contextlib.asynccontextmanager
    async def request(self, context: Context) -> AsyncIterator[None]:
        """Turns refusals into statuses, and tells everyone of what the request changed."""
        try:
            yield
        except (Refused, StoreError) as error:
            if isinstance(error, StoreError):
                self._complain(error)
            await context.abort(_STATUS[type(error)], str(error))
        finally:
            self.settle()

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """For work that nobody waits for, and that is tried again anyway."""
        try:
            yield
        except StoreError as error:
            self._complain(error)
        except Exception:
            if self.private:
                raise
            log.exception("a decision failed; the other jobs go on")

    def settle(self) -> None:
        began = self.now()
        if self.cluster.needs_scheduling and (self.private or began >= self._schedule_at):
            with self.surviving():
                self.cluster.schedule(began)
            self._schedule_at = began + (self.now() - began) / SCHEDULING_SHARE
        for prefix, changed in (
            ("job", self.cluster.changed_jobs),
            ("node", self.cluster.changed_nodes),
        ):
            for name in changed:
                self.wake(f"{prefix} {name}")
            changed.clear()

    def wake(self, topic: str) -> None:
        if event := self._events.pop(topic, None):
            event.set()

    async def wakings(self, topic: str, context: Context, kind: str) -> AsyncIterator[None]:
        """Now, after each change, and now and then, for as long as the caller's token holds."""
        checked_at = self.now()
        while True:
            event = self._events.setdefault(topic, asyncio.Event())
            yield
            with contextlib.suppress(asyncio.TimeoutError):
                await within(event.wait(), RECHECK_S)
            if self.now() - checked_at >= RECHECK_S:
                checked_at = self.now()
                await self.caller(context, kind)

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
        scheduled_at = tidied_at = ticked_at = self.now()
        endings = 0
        while True:
            await asyncio.sleep(TICK_S)
            now = self.now()
            if now - ticked_at > 10 * TICK_S:
                self.cluster.excuse(now - ticked_at)
            ticked_at = now
            if now - scheduled_at >= (TICK_S if self.private else SCHEDULE_ANYWAY_S):
                scheduled_at, self.cluster.needs_scheduling = now, True
            with self.surviving():
                self.cluster.pass_time(now)
            ended = self.cluster.endings.total()
            if not self.private and now - tidied_at >= (TIDY_S if ended == endings else 1):
                tidied_at, endings = now, ended
                with self.surviving():
                    self._tidy()
            if not self.private:
                self._call_beacons(now)
            self.settle()

    def _tidy(self) -> None:
        self.cluster.save_usage()
        for job_id in self.cluster.store.tidy():
            self.logs.forget(job_id)
        self.logs.shrink(self.cluster.jobs)
        members = {
            t.name for t in credentials.listed(self.cluster.store, time.time()) if t.kind == "node"
        }
        for name in set(self.cluster.nodes) - members:
            self.cluster.forget_node(name)

    def _call_beacons(self, now: float) -> None:
        self._calls = {key: call for key, call in self._calls.items() if not call.done()}
        for node, attempt_id, port in self.cluster.silent_parts(now):
            if (key := f"{node.name} {attempt_id}") not in self._calls:
                self._calls[key] = asyncio.create_task(_call_beacon(node, attempt_id, port))

    def _complain(self, error: StoreError) -> None:
        self.store_errors += 1
        if self.now() - self._complained_at > 10:
            self._complained_at = self.now()
            log.error("%s; running jobs go on, and nothing new is recorded", error)


def bearer_of(context: Context) -> str:
    header = next((v for k, v in context.invocation_metadata() or () if k == "authorization"), "")
    return str(header).removeprefix("Bearer ")


async def _call_beacon(node: LiveNode, attempt_id: str, port: int) -> None:
    heard_at, result = node.heard_at, Beacon.UNREACHABLE
    try:
        if port and node.record.address:
            call = asyncio.open_connection(node.record.address, port)
            reader, writer = await within(call, BEACON_S)
            result = Beacon.WEDGED
            with contextlib.closing(writer):
                await within(reader.read(1), BEACON_S)  # the shim answers by hanging up
            result = Beacon.ALIVE
    except ConnectionRefusedError:
        result = Beacon.REFUSED
    except (OSError, asyncio.TimeoutError):
        pass
    if node.heard_at == heard_at:
        node.beacons[attempt_id] = result
    await asyncio.sleep(BEACON_S)
