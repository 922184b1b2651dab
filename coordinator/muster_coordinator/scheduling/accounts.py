"""Who used what. It follows from the jobs' attempts, so nothing is sampled or summed ahead."""

import bisect
import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from muster_proto import job_pb2
from muster_proto.job_pb2 import Attempt, AttemptNode
from muster_proto.sharing_pb2 import Account, AccountsResponse
from muster_proto.state_pb2 import Job

MAX_DAYS = 4000


class Spell(NamedTuple):
    """One attempt's time on one node."""

    owner: str
    node: str
    began_at: float
    ended_at: float
    gpus: float
    # A JobState; zero while it runs.
    outcome: int
    idle_s: float
    utilisation_percent: float | None
    # Before the launch. Only an attempt's first node has it.
    waited_s: float | None


def gpus_of(node: AttemptNode) -> float:
    """A share counts as its part of the GPU's memory."""
    sizes = [gpu.memory_bytes for gpu in node.machine.gpus if gpu.index in node.gpus]
    return node.share_bytes / sizes[0] if node.share_bytes and any(sizes) else len(node.gpus)


def spells(job: Job, now: float) -> Iterator[Spell]:
    queued_at = job.info.submitted_at
    for attempt in (one for one in job.attempts if one.HasField("launched_at")):
        began = attempt.launched_at
        ended = max(attempt.ended_at or job.info.ended_at or now, began)
        for index, node in enumerate(attempt.nodes):
            yield Spell(
                job.info.owner,
                node.name,
                began,
                ended,
                gpus_of(node),
                attempt.outcome if attempt.ended_at else 0,
                min(node.idle_s, ended - began),
                _utilisation(attempt, node),
                None if index else max(began - queued_at, 0),
            )
        queued_at = ended


def _utilisation(attempt: Attempt, node: AttemptNode) -> float | None:
    if node.share_bytes:  # NVML's figure for a shared GPU is that of all of its jobs
        return None
    if node.HasField("utilisation_percent"):
        return node.utilisation_percent
    # Earlier releases measured only training.
    busy = [
        gpu.utilisation_percent
        for gpu in attempt.training.gpus
        if gpu.HasField("utilisation_percent") and gpu.node in (node.name, "")
    ]
    return sum(busy) / len(busy) if busy else None


class Tally:
    def __init__(self, since: float, day_starts: Sequence[float] = ()) -> None:
        self._since, self._edges = since, [*day_starts, math.inf]
        self._users: dict[str, Account] = collections.defaultdict(Account)
        self._nodes: dict[str, Account] = collections.defaultdict(Account)
        self._days, self._total = [Account() for _ in day_starts], Account()

    def add(self, some: Iterable[Spell]) -> None:
        edges = self._edges
        for spell in (spell for spell in some if spell.ended_at >= self._since):
            for account in (self._users[spell.owner], self._nodes[spell.node], self._total):
                _book(account, spell, self._since, math.inf)
            first = max(bisect.bisect_right(edges, spell.began_at) - 1, 0)
            for day in range(first, bisect.bisect_right(edges, spell.ended_at)):
                _book(self._days[day], spell, max(edges[day], self._since), edges[day + 1])

    def result(self) -> AccountsResponse:
        return AccountsResponse(
            users=_ranked(self._users),
            nodes=_ranked(self._nodes),
            days=self._days,
            total=self._total,
        )


def _book(account: Account, spell: Spell, start: float, end: float) -> None:
    """The part of the spell between these times. Its idleness is spread evenly over it."""
    if spell.waited_s is not None and start <= spell.began_at < end:
        account.starts += 1
        account.waited_seconds += spell.waited_s
    used = (min(spell.ended_at, end) - max(spell.began_at, start)) * spell.gpus
    if used <= 0:
        return
    idle = used * spell.idle_s / (spell.ended_at - spell.began_at)
    account.gpu_seconds += used
    account.idle_gpu_seconds += idle
    if spell.outcome == job_pb2.JOB_STATE_HUNG:
        account.hung_gpu_seconds += used - idle
    elif spell.outcome == job_pb2.JOB_STATE_FAILED:
        account.crashed_gpu_seconds += used - idle
    if spell.utilisation_percent is not None:
        account.measured_gpu_seconds += used
        gap = spell.utilisation_percent - account.utilisation_percent
        account.utilisation_percent += gap * used / account.measured_gpu_seconds


def _ranked(accounts: dict[str, Account]) -> list[Account]:
    for name, account in accounts.items():
        account.name = name
    return sorted(accounts.values(), key=lambda account: (-account.gpu_seconds, account.name))
