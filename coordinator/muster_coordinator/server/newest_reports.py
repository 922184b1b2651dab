"""Hearing workers one at a time, so that a flood of reports makes nobody else wait.

A report says all that is so on its node. One that waits for its turn is therefore replaced by the
next, and a coordinator that cannot keep up hears each node less often, with no backlog.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

from muster_proto.service_pb2 import SyncRequest

# gRPC hands over one event in each round of a busy event loop. With one round for each report, the
# backlog would stay in gRPC's own queue, where nothing is replaced and users wait behind it.
ROUNDS_BETWEEN_REPORTS = 6


async def hear_newest(
    requests: AsyncIterator[SyncRequest], turn: asyncio.Lock, hear: Callable[[SyncRequest], None]
) -> None:
    """To the end of one node's call. All nodes share the `turn`."""
    waiting: list[SyncRequest] = []
    stirred = asyncio.Event()

    async def read() -> None:
        async for request in requests:
            waiting[:] = [_instead_of(waiting[0], request) if waiting else request]
            stirred.set()

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: stirred.set())
    try:
        while waiting or not reader.done():
            await stirred.wait()
            async with turn:
                stirred.clear()
                if waiting:
                    hear(waiting.pop())
                for _ in range(ROUNDS_BETWEEN_REPORTS):
                    await asyncio.sleep(0)
        await reader
    finally:
        reader.cancel()


def _instead_of(older: SyncRequest, newer: SyncRequest) -> SyncRequest:
    """With what a worker sends only once."""
    if older.HasField("machine") and not newer.HasField("machine"):
        newer.machine.CopyFrom(older.machine)
    if not newer.readings:
        newer.readings.extend(older.readings)
    return newer
