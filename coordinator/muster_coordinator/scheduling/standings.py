"""Each queued job's place and its reason for waiting, as the last pass left them."""

from collections.abc import Iterable, Iterator, Mapping

from muster_coordinator.scheduling import scheduler
from muster_coordinator.scheduling.needs import Waiting
from muster_coordinator.scheduling.queue import Sorting


class Standings:
    """Those of the jobs that the pass did not read are worked out only if someone asks."""

    def __init__(
        self,
        sorting: Sorting,
        reasons: dict[str, str],
        barred: Iterable[str],
        in_use: Mapping[str, int],
        usage: Mapping[str, float],
    ) -> None:
        """`reasons` are the scheduler's, in the order of turns. `barred` jobs wait for a limit."""
        self.read = reasons | sorting.reasons
        self._sorting, self._in_use, self._usage = sorting, in_use, usage
        self._held_back = {*barred, *sorting.reasons}
        self._changed: set[str] = set()
        self._every: dict[str, tuple[int, str]] | None = None

    def forget(self, job_id: str) -> None:
        self._changed.add(job_id)
        if self._every and job_id in self._every:
            self._every = None

    def join(self, job: Waiting, kind: Waiting) -> bool:
        """Add a new job, if the pass would not have read it either."""
        if kind not in self._sorting.unread:
            return False
        self._sorting.unread[kind][1].append(job)
        self._changed.discard(job.id)
        self._every = None
        return True

    def of(self, job_id: str) -> tuple[int, str] | None:
        """Its place, from 1, and its reason."""
        return self._all().get(job_id)

    def in_turn(self) -> Iterator[tuple[str, bool]]:
        """Each job's id, and whether it waits only for room."""
        return ((job_id, job_id not in self._held_back) for job_id in self._all())

    def _all(self) -> dict[str, tuple[int, str]]:
        if self._every is None:
            left = (entry for entry in self._reasons() if entry[0] not in self._changed)
            self._every = {key: (place, why) for place, (key, why) in enumerate(left, 1)}
        return self._every

    def _reasons(self) -> Iterable[tuple[str, str]]:
        if not self._sorting.unread:
            return self.read.items()
        reasons = dict(self.read)
        waiting = [job for job in self._sorting.ready if job.id in reasons]
        for ahead, alike in self._sorting.unread.values():
            ids = [job.id for job in alike]
            reasons |= dict.fromkeys(ids, self.read.get(ahead, ""))
            self._held_back.update(ids if ahead in self._held_back else ())
            waiting += alike
        turns = scheduler.in_turn(waiting, self._in_use, self._usage)
        return [*((job.id, reasons[job.id]) for job in turns), *self._sorting.reasons.items()]
