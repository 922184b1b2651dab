"""Telling administrators of lost nodes and quarantined GPUs, once each.

What has been told is stored, and the URLs are not. So after a restart, a trouble that lasts and
has not been told is told then.
"""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Sequence

from muster_analysis.report import notices
from muster_coordinator.notices.delivery import WHY, Courier
from muster_coordinator.notices.sender import Outcome
from muster_coordinator.storage.store import Store, StoreError
from muster_proto import event_pb2, specs
from muster_proto.event_pb2 import Event
from muster_proto.util.timeouts import within

# What happens together, as when a switch fails, makes one message.
GATHER_S = 2.0
_SETTING = "troubles told"

log = logging.getLogger("muster")


class NodeNotices:
    def __init__(self, store: Store, courier: Courier, urls: Sequence[str], grace_s: float) -> None:
        """A node is lost once it has been down for `grace_s`. A worker's restart takes less."""
        self._store, self._courier, self._urls, self._grace_s = store, courier, urls, grace_s
        # When each node that is down will count as lost. None is up before it has called.
        self._lost_at = {node.name: time.monotonic() + grace_s for node in store.nodes()}
        self._told: set[notices.Trouble] = {
            (node, gpu) for node, gpu in json.loads(store.setting(_SETTING) or "[]")
        }
        self._saved = set(self._told)
        self._sending: dict[asyncio.Task[None], set[notices.Trouble]] = {}
        self._news = asyncio.Event()

    def hear(self, event: Event) -> None:
        if event.job_id:
            return
        name = event.nodes[0]
        if event.kind == event_pb2.EVENT_KIND_NODE_DOWN:
            self._lost_at[name] = time.monotonic() + self._grace_s
        elif event.kind in (event_pb2.EVENT_KIND_NODE_UP, event_pb2.EVENT_KIND_NODE_REMOVED):
            self._lost_at.pop(name, None)
            self._told.discard((name, None))
        elif event.kind == event_pb2.EVENT_KIND_NODE_QUARANTINED:
            self._told.discard((name, event.gpu))
        self._news.set()

    async def serve(self) -> None:
        try:
            while True:
                await asyncio.sleep(GATHER_S)
                self._news.clear()
                now = time.monotonic()
                try:
                    self._look({name for name, at in self._lost_at.items() if at <= now})
                except StoreError as error:
                    log.error("a restart may repeat the notices of nodes: %s", error)
                next_loss = min((t for t in self._lost_at.values() if t > now), default=now + 3600)
                with contextlib.suppress(asyncio.TimeoutError):
                    await within(self._news.wait(), next_loss - now)
        finally:
            for task in self._sending:
                task.cancel()

    def _look(self, lost: set[str]) -> None:
        troubles = notices.troubles(self._store.nodes(), lost)
        self._sending = {task: keys for task, keys in self._sending.items() if not task.done()}
        if new := {key: words for key, words in troubles.items() if key not in self._told}:
            self._told |= new.keys()
            for url in self._urls:
                task = asyncio.create_task(self._send(notices.of_nodes(new), url))
                self._sending[task] = set(new)
        if (told := self._told.difference(*self._sending.values())) != self._saved:
            self._store.save_setting(_SETTING, json.dumps(list(told)).encode())
            self._saved = told

    async def _send(self, notice: notices.Notice, url: str) -> None:
        if (outcome := await self._courier.deliver(notice, url, "")) != Outcome.SENT:
            service = specs.notice_service(url)
            log.warning("'%s' was not sent to %s: %s", notice.title, service, WHY[outcome])
        self._news.set()
