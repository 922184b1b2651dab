"""Sweeps in the database. All that changes in one is in its jobs' rows."""

from muster_coordinator.storage.store import Store
from muster_proto.job_pb2 import JobInfo
from muster_proto.state_pb2 import Sweep

_JOBS = "SELECT 1 FROM jobs WHERE jobs.sweep = 's' || sweeps.number"


class Sweeps:
    def __init__(self, store: Store) -> None:
        self._store = store

    def save(self, sweep: Sweep) -> None:
        row = _number(sweep.info.id), sweep.info.owner, sweep.SerializeToString()
        self._store.rows("INSERT OR REPLACE INTO sweeps VALUES (?, ?, ?)", *row)

    def get(self, sweep_id: str) -> Sweep | None:
        found = self._store.rows("SELECT body FROM sweeps WHERE number = ?", _number(sweep_id))
        return Sweep.FromString(found[0][0]) if found else None

    def members(self, sweep_id: str) -> list[JobInfo]:
        found = self._store.rows("SELECT info FROM jobs WHERE sweep = ? ORDER BY number", sweep_id)
        return [JobInfo.FromString(info) for (info,) in found]

    def folded_page(self, *, ended: bool, owner: str | None, before: int, limit: int) -> list[str]:
        """The ids of sweeps, and of jobs that are in none. Newest first."""
        wanted = "number < ?1 AND owner = coalesce(?2, owner)"
        found = self._store.rows(
            f"SELECT number, id FROM jobs WHERE {wanted} AND ended = ?3 AND sweep IS NULL "
            f"UNION ALL SELECT number, 's' || number FROM sweeps WHERE {wanted} "
            f"AND EXISTS ({_JOBS} AND ended = 0) != ?3 ORDER BY number DESC LIMIT ?4",
            *(before, owner, ended, limit),
        )
        return [name for _, name in found]

    def tidy(self) -> None:
        """Forget those whose jobs have all left the history."""
        self._store.rows(f"DELETE FROM sweeps WHERE NOT EXISTS ({_JOBS})")


def _number(sweep_id: str) -> int:
    return int(sweep_id.removeprefix("s"))
