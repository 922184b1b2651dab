"""Getting one notice to one URL: a few tries, each in a process of its own."""

import asyncio
import collections
import contextlib
import json
import math
import sys
from collections.abc import Collection
from subprocess import DEVNULL, PIPE

import tenacity

from muster_analysis.report.notices import Notice
from muster_coordinator.notices import sender
from muster_coordinator.notices.sender import Outcome

# Each user gets a few of the processes, so that one's dead service holds up nobody else's.
MAX_SENDERS, MAX_SENDERS_EACH = 8, 2

# Apprise's own words may quote the URL, so these are all that is ever said.
WHY = {
    Outcome.BROKEN: "Apprise could not be run",
    Outcome.MALFORMED: "Apprise cannot read the URL",
    Outcome.FORBIDDEN: "the cluster's administrator does not allow its destination",
    Outcome.UNREACHABLE: "the service could not be reached",
    Outcome.NOT_ACCEPTED: "the service refused it or gave no answer",
    Outcome.TIMED_OUT: "the service did not take it in time",
}
_FINAL = Outcome.SENT, Outcome.MALFORMED, Outcome.FORBIDDEN


class Courier:
    def __init__(self, tries: int, patience_s: float = math.inf) -> None:
        """A try that fails after `patience_s` is the last."""
        self._retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(lambda outcome: outcome not in _FINAL),
            stop=tenacity.stop_after_attempt(tries) | tenacity.stop_after_delay(patience_s),
            wait=tenacity.wait_exponential(0.5, max=300),
            retry_error_callback=lambda state: state.outcome and state.outcome.result(),
        )
        self._all = asyncio.Semaphore(MAX_SENDERS)
        self._each: dict[str, asyncio.Semaphore] = collections.defaultdict(
            lambda: asyncio.Semaphore(MAX_SENDERS_EACH)
        )

    async def deliver(
        self, notice: Notice, url: str, owner: str, only: Collection[tuple[str, int]] | None = None
    ) -> Outcome:
        """`only` lists the hosts and ports that may be called, if not all may."""
        order = notice._asdict() | {"url": url, "only": None if only is None else list(only)}
        return await self._retrying.copy()(self._try, json.dumps(order).encode(), owner)

    async def _try(self, order: bytes, owner: str) -> Outcome:
        async with self._each[owner], self._all:
            try:
                # By its path, so that nothing in the user's folder shadows a module, and in its
                # own session, so that the Ctrl-C which cancels a job does not cancel the notice.
                process = await asyncio.create_subprocess_exec(
                    *(sys.executable, sender.__file__),
                    stdin=PIPE,
                    stdout=DEVNULL,
                    stderr=DEVNULL,
                    start_new_session=True,
                )
            except OSError:
                return Outcome.BROKEN
            try:
                await process.communicate(order)
            except asyncio.CancelledError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
                raise
        return next((known for known in Outcome if known == process.returncode), Outcome.BROKEN)
