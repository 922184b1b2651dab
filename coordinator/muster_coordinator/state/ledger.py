"""The accounts of jobs that have ended, which outlast the jobs' own records."""

from collections.abc import Iterable, Iterator

from muster_coordinator.scheduling import accounts
from muster_coordinator.scheduling.accounts import Spell
from muster_coordinator.storage.store import Store
from muster_proto.state_pb2 import Job

# So many are read at a time, since nothing else is served meanwhile.
JOBS, SPELLS = 200, 2000


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store

    def book(self) -> int:
        """Enter some of the ended jobs that are not in it yet, and return how many."""
        store = self._store
        due = store.rows(
            "SELECT number, body FROM jobs WHERE ended = 1 AND booked = 0 LIMIT ?", JOBS
        )
        if not due:
            return 0
        insert = f"INSERT INTO spells VALUES (NULL, ?{', ?' * len(Spell._fields)})"
        with store.transaction():
            for number, body in due:
                for spell in accounts.spells(Job.FromString(body), 0):
                    store.rows(insert, number, *spell)
                store.rows("UPDATE jobs SET booked = 1 WHERE number = ?", number)
        return len(due)

    def pages(self, going: Iterable[Job], since: float, now: float) -> Iterator[list[Spell]]:
        """Every spell once, even if jobs end between pages. `going` is read after the booking."""
        while self.book():
            yield []
        ((last,),) = self._store.rows("SELECT coalesce(max(number), 0) + 1 FROM spells")
        yield [spell for job in going for spell in accounts.spells(job, now)]
        query = (
            f"SELECT number, {', '.join(Spell._fields)} FROM spells "
            "WHERE number < ? AND ended_at >= ? ORDER BY number DESC LIMIT ?"
        )
        while rows := self._store.rows(query, last, since, SPELLS):
            last = rows[-1][0]
            yield [Spell(*row[1:]) for row in rows]
