"""Jobs that come at once start their first programs in turn, as many at a time as there are cores.

Side by side, each would be as late as the last. They would then also end together, and the next
ones would come at once again.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

# A start that takes longer waits for a disk or a container, and must hold up nobody.
LONGEST_TURN_S = 0.5


class StartLine:
    def __init__(self) -> None:
        self._cores = asyncio.Semaphore(len(os.sched_getaffinity(0)))

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        await self._cores.acquire()
        lasting = asyncio.create_task(asyncio.sleep(LONGEST_TURN_S))
        lasting.add_done_callback(lambda _: self._cores.release())
        try:
            yield
        finally:
            lasting.cancel()
