import asyncio

import pytest

from muster_proto.util.timeouts import within


@pytest.mark.parametrize("turns", range(3))
def test_a_cancellation_that_comes_with_the_result_is_not_lost(turns):
    async def race():
        event = asyncio.Event()

        async def work():
            await within(event.wait(), 60)
            await asyncio.Future()

        task = asyncio.create_task(work())
        for _ in range(3):
            await asyncio.sleep(0)
        event.set()
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        return task.cancelled()

    assert asyncio.run(race())


def test_what_is_late_has_been_wound_up_when_the_error_comes():
    wound_up = []

    async def endless():
        try:
            await asyncio.Future()
        finally:
            wound_up.append(True)

    async def wait():
        assert await within(asyncio.sleep(0, "prompt"), 60) == "prompt"
        with pytest.raises(asyncio.TimeoutError):
            await within(endless(), 0.01)
        assert wound_up

    asyncio.run(wait())
