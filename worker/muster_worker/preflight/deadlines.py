"""Holding a probe or a rehearsal to the deadlines that it announces."""

import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Literal, TypedDict

from muster_proto.watch_pb2 import Heartbeat
from muster_worker.observe.activity import ActivityMeter
from muster_worker.observe.clock import RunningClock
from muster_worker.shim.messages import Event
from muster_worker.shim.processes import Tree
from muster_worker.shim_client import Supervised

# Imports, contexts and first connections, while they show activity; and without it.
START_UP_S = 180.0
IDLE_START_UP_S = 30.0
LATE_S = 1.0


class Overdue(TypedDict):
    event: Literal["overdue"]
    phase: str
    after_s: float


@dataclass
class _Phase:
    name: str
    began: float
    allow_s: float | None


async def timed_events(
    program: Supervised, when_late: Callable[[], None] | None = None
) -> AsyncGenerator[Event | Overdue, None]:
    """The program's events, to its end or until it is overdue."""
    clock, tree, meter = RunningClock(), Tree(), ActivityMeter()
    phases = {0: _Phase("import", 0.0, None)}
    while program.end is None:
        events = await program.events(0.1)
        now = clock.advance(time.monotonic())
        for event in events:
            if event["event"] == "phase":
                phases[event["rank"]] = _Phase(event["name"], now, event["allow_s"])
            else:
                yield event
        # A rank that is still starting holds up all the others, through no fault of any link.
        starting = [phase for phase in phases.values() if phase.allow_s is None]
        phase = max(starting or phases.values(), key=lambda phase: phase.began)
        lasted = now - phase.began
        if lasted < LATE_S or program.end:
            meter.reset(now)
            continue
        if phase.allow_s is None:
            family = tree.refresh().below(program.pid)
            meter.sample(now, family, None, Heartbeat(awaits_children=True))
            overdue = lasted > START_UP_S or meter.idle_s(now) > IDLE_START_UP_S
        else:
            overdue = lasted > phase.allow_s
            if when_late:
                when_late()
        if overdue:
            yield Overdue(event="overdue", phase=phase.name, after_s=lasted)
            return
