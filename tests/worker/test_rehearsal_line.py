"""Which rehearsals share a program. A real one is shared in tests/end_to_end/test_cluster.py."""

import asyncio
from pathlib import Path

import pytest

from muster_proto import hardware_pb2 as hw
from muster_proto.node_pb2 import Placement, RehearseOrder
from muster_worker.rehearsal_line import RehearsalLine
from muster_worker.shim_process import Context

PASSED, ERROR = hw.REHEARSAL_OUTCOME_PASSED, hw.REHEARSAL_OUTCOME_ERROR


class Node:
    """Its programs load at once, and end when `over` is set."""

    def __init__(self, faulty=()):
        self.line, self.faulty = RehearsalLine(), set(faulty)
        self.begun, self.running, self.over = [], [], asyncio.Event()

    def ask(self, *gpus, python="python", env=None):
        async def rehearse(guests):
            on = [*gpus, *guests()]
            self.begun.append(on)
            self.running.append(on)
            try:
                await self.over.wait()
            finally:
                await asyncio.sleep(0)  # its processes take a while to go
                self.running.remove(on)
            return hw.Rehearsal(gpus=gpus, outcome=ERROR if self.faulty & set(on) else PASSED)

        order = RehearseOrder(placement=Placement(gpus=gpus, env=env))
        context = Context(python, "/", {}, Path(f"/attempt{gpus}"))
        return asyncio.create_task(self.line.run(order, context, rehearse))

    async def until_begun(self):
        while not self.begun:
            await asyncio.sleep(0)

    async def results(self, *tasks):
        self.over.set()
        return [(list(each.gpus), each.outcome) for each in await asyncio.gather(*tasks)]


def test_only_single_gpus_with_the_same_software_and_variables_share_a_program():
    async def check():
        node = Node()
        tasks = [node.ask(0), node.ask(1, 2), node.ask(3, python="other"), node.ask(4)]
        results = await node.results(*tasks, node.ask(5, env={"NCCL_IB_DISABLE": "1"}))
        assert results == [(gpus, PASSED) for gpus in ([0], [1, 2], [3], [4], [5])]
        assert sorted(node.begun) == [[0, 4], [1, 2], [3], [5]]

    asyncio.run(check())


def test_a_latecomer_does_not_take_the_pass_of_a_program_that_never_saw_its_gpu():
    async def check():
        node = Node(faulty=[1])
        first = node.ask(0)
        await node.until_begun()
        assert await node.results(first, node.ask(1)) == [([0], PASSED), ([1], ERROR)]
        assert node.begun == [[0], [1]]

    asyncio.run(check())


@pytest.mark.parametrize("faulty", [0, 1])
def test_one_gpus_failure_is_not_held_against_another(faulty):
    async def check():
        node = Node([faulty])
        results = await node.results(node.ask(0), node.ask(1))
        assert results == [([gpu], ERROR if gpu == faulty else PASSED) for gpu in (0, 1)]
        assert node.begun[0] == [0, 1]

    asyncio.run(check())


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_cancelled_job_leaves_nothing_on_its_gpu_and_the_other_goes_on(leaver):
    async def check():
        node = Node()
        tasks = [node.ask(0), node.ask(1)]
        await node.until_begun()
        tasks[leaver].cancel()
        await asyncio.wait([tasks[leaver]])
        assert node.begun[0] == [0, 1] and [0, 1] not in node.running
        assert await node.results(tasks[1 - leaver]) == [([1 - leaver], PASSED)]

    asyncio.run(check())
