"""When a node's rehearsals run, and which of them share a program.

Importing torch is most of a rehearsal. So those of one GPU each, which would start the very same
program, join one that is still importing. It forks for each GPU, and only a pass of all counts.
"""

import asyncio
import dataclasses
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from muster_proto import hardware_pb2 as hw
from muster_proto.node_pb2 import RehearseOrder
from muster_worker.sentinel.muster_sentinel.frozen import SNAPSHOT
from muster_worker.shim_process import Context

# Starts a program. Once that has loaded, it asks which further GPUs to rehearse on, each alone.
Rehearse = Callable[[Callable[[], list[int]]], Awaitable[hw.Rehearsal]]


@dataclasses.dataclass
class _Shared:
    context: Context
    env: dict[str, str]
    task: asyncio.Task[hw.Rehearsal]
    guests: list[int]


class RehearsalLine:
    def __init__(self) -> None:
        # A rehearsal keeps a core busy, so with more at once none would end sooner and most later.
        self._cores = asyncio.Semaphore(len(os.sched_getaffinity(0)))
        self._importing: list[_Shared] = []

    async def run(self, order: RehearseOrder, context: Context, rehearse: Rehearse) -> hw.Rehearsal:
        if order.rendezvous.nodes:
            return await rehearse(list)  # it waits for no core, since the others' deadlines run
        if len(order.placement.gpus) == 1 and (
            result := await self._share(order, context, rehearse)
        ):
            return result
        return await self._on_a_core(rehearse, list)

    async def _share(
        self, order: RehearseOrder, context: Context, rehearse: Rehearse
    ) -> hw.Rehearsal | None:
        """None if it must be run again alone, since it is not known whose failure that was."""
        context, env = _without_attempt(context), dict(order.placement.env)
        shared = next((s for s in self._importing if (s.context, s.env) == (context, env)), None)
        if shared:
            shared.guests += order.placement.gpus
        else:
            shared = self._begin(context, env, rehearse)
        try:
            await asyncio.wait([shared.task])
        finally:
            # Whoever leaves gives up a GPU, and perhaps the program's folder, so the program goes.
            shared.task.cancel()
            await asyncio.wait([shared.task])
        if not shared.guests:
            return shared.task.result()
        if shared.task.cancelled() or shared.task.exception():
            return None
        result = hw.Rehearsal()
        result.CopyFrom(shared.task.result())
        result.gpus[:] = order.placement.gpus
        return result if result.outcome == hw.REHEARSAL_OUTCOME_PASSED else None

    def _begin(self, context: Context, env: dict[str, str], rehearse: Rehearse) -> _Shared:
        def close() -> list[int]:
            self._importing = [other for other in self._importing if other is not shared]
            return shared.guests

        shared = _Shared(context, env, asyncio.create_task(self._on_a_core(rehearse, close)), [])
        shared.task.add_done_callback(lambda _: close())
        self._importing.append(shared)
        return shared

    async def _on_a_core(self, rehearse: Rehearse, guests: Callable[[], list[int]]) -> hw.Rehearsal:
        async with self._cores:
            return await rehearse(guests)


def _without_attempt(context: Context) -> Context:
    """A rehearsal runs none of the job's code, so whose copy of it is named does not matter."""
    env = {name: value for name, value in context.env.items() if name != SNAPSHOT}
    return dataclasses.replace(context, scratch=Path(), env=env)
