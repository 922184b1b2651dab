"""Limits and preemption, as one pass of the scheduler consults them."""

from collections.abc import Iterable, Iterator, Sequence

from muster_coordinator.scheduling import limits, preemption, scheduler
from muster_coordinator.scheduling.needs import Need, Waiting
from muster_coordinator.scheduling.reservations import Reserved
from muster_coordinator.scheduling.rooms import Room

_MAKING_ROOM = "waiting for preempted jobs to save and stop"


class LabPolicy(scheduler.Policy):
    def __init__(self, allowance: limits.Allowance, rooms: Sequence[Room], now: float) -> None:
        self.promised = {job.id for room in rooms for job in room.promised}
        self.evictions: list[preemption.Eviction] = []
        # The jobs that wait for a limit.
        self.barred: set[str] = set()
        self._allowance, self._rooms, self._now = allowance, {r.name: r for r in rooms}, now
        priorities = [t.priority for room in rooms for t in room.tenants if t.preemptible]
        # The lowest priority that any running job gives way to.
        self._lowest = min(priorities, default=2**31) + (not allowance.borrowed)
        # Priorities only fall during a pass, so a need that found no victims will find none.
        self._hopeless: set[Need] = set()
        # Otherwise a long queue need not ask about each job.
        self.matters = bool(priorities or self.promised or allowance.is_bounded)

    def vetted(self, in_turn: Iterable[Waiting]) -> Iterator[tuple[Waiting, str]]:
        for job, reason in self._allowance.vetted(in_turn):
            if reason:
                self.barred.add(job.id)
            yield job, reason

    def count(self, job: Waiting, nodes: Sequence[str], gpus_each: int = 0) -> None:
        need = job.need
        each = 0 if need.share_bytes else gpus_each
        self._allowance.count(job, sum(each or limits.weight(need, self._rooms[n]) for n in nodes))

    def make_room(self, job: Waiting, reserved: Reserved) -> str:
        if job.id not in self.promised and not self._evict(job, reserved):
            return ""
        rooms = (room for room in self._rooms.values() if job.id in (p.id for p in room.promised))
        self.count(job, [room.name for room in rooms])
        return _MAKING_ROOM

    def _evict(self, job: Waiting, reserved: Reserved) -> bool:
        too_low = job.priority < self._lowest
        if too_low or job.borrows or not job.may_preempt or job.need in self._hopeless:
            return False
        rooms = list(self._rooms.values())
        eviction = preemption.plan(job, rooms, reserved, self._allowance.borrowed, self._now)
        if eviction is None:
            self._hopeless.add(job.need)
            return False
        self.evictions.append(eviction)
        for room in rooms:
            room.promised += (job,) if room.name in eviction.nodes else ()
            room.tenants = [
                t._replace(leaving=True) if t.id in eviction.victims else t for t in room.tenants
            ]
        return True
