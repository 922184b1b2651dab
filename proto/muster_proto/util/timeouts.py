"""Waiting with a time limit."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(awaitable: Awaitable[T], timeout_s: float) -> T:
    """Raises asyncio.TimeoutError.

    Before Python 3.12, asyncio.wait_for drops a cancellation that comes together with the result.
    Whoever then waits for the cancelled task waits for ever.
    """
    task = asyncio.ensure_future(awaitable)
    # An error that nobody is left to receive is not worth a line in the log.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        await asyncio.wait([task], timeout=timeout_s)
    finally:
        if late := task.cancel():
            await asyncio.wait([task])
    if late and task.cancelled():
        raise asyncio.TimeoutError
    return task.result()
