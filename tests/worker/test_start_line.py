"""Jobs that come at once start in turn."""

import asyncio
import math
import os

from muster_proto.util.timeouts import within
from muster_worker import start_line

CORES = len(os.sched_getaffinity(0))


async def start(line, begun, over):
    async with line.turn():
        begun.append(over)
        await over.wait()


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def test_one_more_start_than_there_are_cores_waits_for_one_to_end(monkeypatch):
    monkeypatch.setattr(start_line, "LONGEST_TURN_S", math.inf)

    async def scenario():
        line, begun = start_line.StartLine(), []
        tasks = [asyncio.create_task(start(line, begun, asyncio.Event())) for _ in range(CORES + 2)]
        await settle()
        assert len(begun) == CORES
        begun[0].set()
        await settle()
        assert len(begun) == CORES + 1
        tasks[-2].cancel()  # a job that is cancelled gives its turn back, too
        await settle()
        assert len(begun) == CORES + 2

    asyncio.run(scenario())


def test_starts_that_never_end_hold_up_nobody(monkeypatch):
    monkeypatch.setattr(start_line, "LONGEST_TURN_S", 0.01)

    async def scenario():
        line, begun, over = start_line.StartLine(), [], asyncio.Event()
        tasks = [asyncio.create_task(start(line, begun, over)) for _ in range(3 * CORES)]
        while len(begun) < len(tasks):
            await asyncio.sleep(0.01)
        assert not any(task.done() for task in tasks)

    asyncio.run(within(scenario(), 30))
