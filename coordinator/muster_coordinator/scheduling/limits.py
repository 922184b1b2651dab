"""Each user's limits: what they refuse, and how many more GPUs they allow.

A preemptible job takes nothing from the limit of its owner's other jobs. One that does not fit
under the limit *borrows*: it gets only what every other job has left idle.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from muster_coordinator.scheduling.admission import OverLimit, Refused
from muster_coordinator.scheduling.needs import ALL, Need, Waiting, matches
from muster_coordinator.scheduling.rooms import Room, capable
from muster_proto import specs
from muster_proto.job_pb2 import JobSpec
from muster_proto.sharing_pb2 import Limits, LimitTable
from muster_proto.util import text

FIELDS = tuple(Limits.DESCRIPTOR.fields_by_name)
MAX_USERS = 10_000
# Shares are fractions, whose sum may come out a hair above a whole number.
_SLACK = 1e-9


class Holding(NamedTuple):
    """The GPUs of a job that has nodes."""

    id: str
    gpus: float
    preemptible: bool
    priority: int
    since: float


def of(table: LimitTable, owner: str) -> Limits:
    """With every field set."""
    limits = Limits(**dict.fromkeys(FIELDS, math.inf))
    limits.MergeFrom(table.defaults)
    if owner in table.users:
        limits.MergeFrom(table.users[owner])
    return limits


def bounds_gpus(table: LimitTable) -> bool:
    return any(one.HasField("max_gpus") for one in (table.defaults, *table.users.values()))


def changed(table: LimitTable, user: str, given: Limits, clear: Sequence[str]) -> LimitTable:
    whole = all(
        n == math.inf or (n.is_integer() and abs(n) < 2**31)
        for n in (given.max_gpus, given.max_priority)
    )
    times = [value for field, value in given.ListFields() if field.name.endswith("_s")]
    if not (whole and given.max_gpus >= 0 and all(s > 0 for s in times)) or set(clear) - {*FIELDS}:
        raise Refused("a limit is out of range")
    new = LimitTable.FromString(table.SerializeToString())
    limits = new.users[user] if user else new.defaults
    for name in FIELDS:
        if name in clear:
            limits.ClearField(name)  # type: ignore[arg-type]
    limits.MergeFrom(given)
    if user and not limits.ListFields():
        del new.users[user]
    if len(new.users) > MAX_USERS:
        raise Refused(f"at most {MAX_USERS:,} users can have limits of their own")
    return new


def enforce(limits: Limits, spec: JobSpec, need: Need, rooms: Sequence[Room]) -> None:
    """Raises OverLimit. A time or a priority that the job leaves unsaid becomes the limit."""
    if spec.priority > limits.max_priority:
        if spec.priority:
            raise OverLimit(
                f"--priority {spec.priority} is over your limit of {limits.max_priority:.0f}"
            )
        spec.priority = int(limits.max_priority)
    has_time = spec.HasField("time_limit_s")
    if (spec.time_limit_s if has_time else math.inf) > limits.max_time_s:
        if spec.time_is_off or (has_time and not spec.time_is_default):
            raise OverLimit(f"--time is over your limit of {text.duration(limits.max_time_s)}")
        spec.time_limit_s = limits.max_time_s
    if spec.time_limit_s + spec.shutdown_timeout_s > limits.max_time_s + specs.LONGEST_GRACE_S:
        raise OverLimit(
            f"--time and --shutdown-timeout together may pass your limit of "
            f"{text.duration(limits.max_time_s)} by {text.duration(specs.LONGEST_GRACE_S)} at most"
        )
    if not spec.preemptible and within(need, limits.max_gpus, rooms) is None:
        raise OverLimit(
            f"the job needs more than your limit of {_gpus(limits.max_gpus)} at once; "
            "with --preemptible it may run while GPUs are idle"
        )


def weight(need: Need, room: Room) -> float:
    """The fewest GPUs that the job counts as on this node. A share's GPU may be the smallest."""
    if need.min_gpus != ALL and not need.share_bytes:
        return need.min_gpus
    gpus = [gpu for gpu in room.gpus if matches(need, gpu)]
    if need.share_bytes:
        return max((need.share_bytes / gpu.memory_bytes for gpu in gpus), default=1)
    return max(len(gpus), 1)


def within(need: Need, gpus: float, rooms: Sequence[Room]) -> Need | None:
    """The need, narrowed so that it takes no more than `gpus`. None if that cannot be."""
    if not need.max_gpus or gpus == math.inf:
        return need
    gpus += _SLACK
    if need.min_gpus == ALL or need.share_bytes:
        weights = {room.name: weight(need, room) for room in capable(need, rooms)}
        over = {name for name, each in weights.items() if each * need.min_nodes > gpus}
        if over and len(weights) - len(over) < need.min_nodes:
            return None
        most = max((each for name, each in weights.items() if name not in over), default=1)
        nodes = max(min(need.max_nodes, int(gpus / most)), need.min_nodes)
        return need._replace(excluded=need.excluded | over, max_nodes=nodes)
    nodes = min(need.max_nodes, int(gpus / need.min_gpus))
    if nodes < need.min_nodes:
        return None
    each = int(gpus / nodes)
    return need._replace(
        max_nodes=nodes, max_gpus=each if need.max_gpus == ALL else min(each, need.max_gpus)
    )


class Allowance:
    """For one pass of the scheduler."""

    def __init__(
        self, table: LimitTable, held: Iterable[tuple[str, Holding]], rooms: Sequence[Room]
    ) -> None:
        self._table, self._rooms, self.is_bounded = table, rooms, bounds_gpus(table)
        self._held: dict[str, list[Holding]] = collections.defaultdict(list)
        for owner, holding in held:
            self._held[owner].append(holding)
        self._limits: dict[str, float] = {}
        self._known: dict[tuple[str, Need, bool, int], tuple[Need | None, bool]] = {}
        # The jobs that run beyond their owners' limits: the lowest in priority, and the youngest.
        self.borrowed = {job_id for owner in list(self._held) for job_id in self._beyond(owner)}

    def vetted(self, in_turn: Iterable[Waiting]) -> Iterator[tuple[Waiting, str]]:
        """Each job as its limit leaves it, with the reason if it must wait. Borrowers come last."""
        borrowers = []
        # By owner: a job that waits for the limit, which smaller ones must not keep from it.
        first: dict[str, str] = {}
        for job in in_turn:
            if (limit := self._limit(job.owner)) == math.inf or not job.need.max_gpus:
                yield job, ""
                continue
            need, possible = self._narrowed(job)
            if need and job.owner not in first:
                yield job._replace(need=need), ""
            elif job.preemptible:
                borrowers.append(job._replace(borrows=True))
            else:
                why = f"waiting within {job.owner}'s limit of {_gpus(limit)} at once"
                if not possible:
                    why = f"waiting for {job.owner}'s limit of {_gpus(limit)} to be raised"
                elif first.setdefault(job.owner, job.id) != job.id:
                    why += f", behind job {first[job.owner]}"
                yield job, why
        yield from ((job, "") for job in borrowers)

    def count(self, job: Waiting, gpus: float) -> None:
        """The job has started, or room is being kept for it."""
        if gpus and self._limit(job.owner) < math.inf:
            self._held[job.owner].append(Holding(job.id, gpus, job.preemptible, job.priority, 0))
            self._known.clear()

    def _limit(self, owner: str) -> float:
        if owner not in self._limits:
            self._limits[owner] = of(self._table, owner).max_gpus
        return self._limits[owner]

    def _narrowed(self, job: Waiting) -> tuple[Need | None, bool]:
        """And whether it would fit if its owner held nothing."""
        if (key := (job.owner, job.need, job.preemptible, job.priority)) not in self._known:
            limit = self._limit(job.owner)
            held = sum(
                one.gpus
                for one in self._held[job.owner]
                if not one.preemptible or (job.preemptible and one.priority >= job.priority)
            )
            need = within(job.need, limit - held, self._rooms)
            self._known[key] = need, bool(need or within(job.need, limit, self._rooms))
        return self._known[key]

    def _beyond(self, owner: str) -> Iterator[str]:
        left = self._limit(owner) + _SLACK
        for one in sorted(self._held[owner], key=lambda h: (h.preemptible, -h.priority, h.since)):
            left -= one.gpus
            if left < 0 and one.preemptible and one.gpus:
                yield one.id


def _gpus(count: float) -> str:
    return text.counted(int(count), "GPU")
