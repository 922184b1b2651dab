"""What a cluster's coordinator does beyond a run's: tokens, tidying, and calling silent nodes."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

from muster_analysis.report.events import describe
from muster_coordinator.auth import credentials
from muster_coordinator.auth.credentials import Identity
from muster_coordinator.lifecycle.lost_nodes import Beacon
from muster_coordinator.notices.allow_list import AllowList
from muster_coordinator.placement.shared_queue import SharedQueue
from muster_coordinator.server.coordinator import Clock, Context, Coordinator, bearer_of, log
from muster_coordinator.state import ledger
from muster_coordinator.state.nodes import LiveNode
from muster_coordinator.storage.logs import Logs
from muster_proto import event_pb2
from muster_proto.event_pb2 import Event
from muster_proto.rpc.channels import grpc
from muster_proto.util.timeouts import within

TIDY_S = 60.0
# An ended job's environment and URLs must soon leave the database's log too.
TIDY_AFTER_END_S = 1.0
BEACON_S = 2.0


class Service(Coordinator):
    SCHEDULING_SHARE = 0.1
    SCHEDULE_ANYWAY_S = 2.0
    # The waits between them come to about 14 minutes.
    NOTICE_TRIES, NOTICE_PATIENCE_S = 12, math.inf

    def __init__(self, queue: SharedQueue, logs: Logs, now: Clock, allowed: AllowList) -> None:
        super().__init__(queue, logs, now, allowed)
        self.notices.on_erased = self._tidy_soon
        self._queue, self._tidied_at, self._tidy_s = queue, now(), TIDY_S
        self._calls: dict[str, asyncio.Task[None]] = {}
        queue.changes.subscribers.append(self._hear)
        queue.sweeps.on_news = lambda sweep_id: self.notices.hear(Event(job_id=sweep_id))

    async def caller(self, context: Context, kind: str) -> Identity:
        identity = credentials.identify(self.cluster.store, bearer_of(context), time.time())
        if identity is None:
            await context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "the token is wrong, expired or revoked"
            )
        if identity.kind != kind:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, f"this needs a {kind} token")
        return identity

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            with super().surviving():
                yield
        except Exception:
            log.exception("a decision failed; the other jobs go on")

    def tick(self, now: float) -> None:
        super().tick(now)
        if now - self._tidied_at >= self._tidy_s:
            self._tidied_at, self._tidy_s = now, TIDY_S
            with self.surviving():
                self._tidy(now)
        self._calls = {key: call for key, call in self._calls.items() if not call.done()}
        for node, attempt_id, port in self._queue.silent_parts(now):
            if (key := f"{node.name} {attempt_id}") not in self._calls:
                self._calls[key] = asyncio.create_task(_call_beacon(node, attempt_id, port))

    def _hear(self, event: Event) -> None:
        subject = f"job {event.job_id}" if event.job_id else f"node {event.nodes[0]}"
        log.info("%s: %s", subject, describe(event))
        if event.kind == event_pb2.EVENT_KIND_JOB_ENDED:
            self._tidy_soon()

    def _tidy_soon(self) -> None:
        self._tidy_s = TIDY_AFTER_END_S

    def _tidy(self, now: float) -> None:
        store = self.cluster.store
        self._queue.save_usage()
        self._queue.snapshots.collect(now)
        if self._queue.ledger.book() == ledger.JOBS:
            self._tidy_soon()
        for job_id in store.tidy():
            self.logs.forget(job_id)
        self._queue.sweeps.stored.tidy()
        self.logs.shrink(self.cluster.jobs)
        members = {t.name for t in credentials.listed(store, time.time()) if t.kind == "node"}
        for name in set(self.cluster.nodes) - members:
            self.cluster.nodes.forget(name, now)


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
