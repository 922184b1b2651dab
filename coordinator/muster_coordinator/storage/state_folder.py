"""Opening a cluster's two databases, and refusing a pair of which one has been lost.

SQLite takes an empty file for a new database, and would start a new cluster without a word.
"""

import contextlib
from pathlib import Path

from muster_coordinator.storage import logs, store
from muster_coordinator.storage.store import StoreError

_RESTORE = "Restore it from the backup, as docs/administering.md says (/var/backups/muster)"


def open_store(state: Path) -> store.Store:
    """logs.db is made last, so where it exists there has been a cluster."""
    path, was_used = state / store.FILE, (state / logs.FILE).exists()
    lost = f"{_RESTORE}, or empty {state} to start a new cluster, with new tokens"
    if was_used and not _size(path):
        raise StoreError(f"{path} is empty or missing, though {logs.FILE} is there. {lost}")
    try:
        database = store.Store(path)
        has_identity = database.setting("certificate")
    except StoreError as error:
        raise StoreError(f"{error}. If it is damaged: {lost}") from error
    if was_used and not has_identity:
        database.close()
        raise StoreError(f"{path} holds no cluster, though {logs.FILE} is there. {lost}")
    return database


def open_logs(state: Path, database: store.Store) -> logs.Logs:
    path = state / logs.FILE
    lost = f"{_RESTORE}, or delete it to go on without the output of past jobs"
    if path.exists() and not _size(path) and database.rows("SELECT 1 FROM jobs LIMIT 1"):
        raise StoreError(f"{path} is empty, though {store.FILE} has jobs. {lost}")
    is_new = not path.exists()
    try:
        output = logs.Logs(path)
    except StoreError as error:
        raise StoreError(f"{error}. If it is damaged: {lost}") from error
    if is_new:
        output.mark_lost(job for (job,) in database.rows("SELECT id FROM jobs WHERE ended = 1"))
    return output


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0
