"""Users' snapshots, by content. Each user has their own, so none can learn what another holds."""

import zlib
from collections.abc import Iterable, Iterator

from muster_coordinator.storage.store import Store
from muster_proto import snapshots
from muster_proto.snapshot_pb2 import Manifest

# For each user. Past it, the snapshots of the jobs that ended longest ago go first.
USER_BYTES = 2 << 30
# From an upload to the submission that needs it.
UNCLAIMED_S = 3600.0
# In one round, so that collecting never holds up the coordinator for long.
COLLECTED_SNAPSHOTS, COLLECTED_BLOCKS = 10, 5000

_NEEDED = "SELECT 1 FROM jobs WHERE jobs.snapshot = snapshots.id AND jobs.owner = snapshots.owner"


class NoRoom(Exception):
    pass


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store = store

    def has(self, owner: str, snapshot_id: str) -> bool:
        query = "SELECT 1 FROM snapshots WHERE owner = ? AND id = ?"
        return bool(self._store.rows(query, owner, snapshot_id))

    def touch(self, owner: str, snapshot_id: str, now: float) -> bool:
        """Keep it for a submission that is about to come. Returns whether it is there."""
        query = "UPDATE snapshots SET used_at = ? WHERE owner = ? AND id = ?"
        self._store.rows(query, now, owner, snapshot_id)
        return self.has(owner, snapshot_id)

    def manifest(self, owner: str, snapshot_id: str) -> Manifest | None:
        query = "SELECT manifest FROM snapshots WHERE owner = ? AND id = ?"
        found = self._store.rows(query, owner, snapshot_id)
        return Manifest.FromString(zlib.decompress(found[0][0])) if found else None

    def sizes(self, owner: str, digests: Iterable[bytes]) -> dict[bytes, int]:
        """Of those blocks that are there."""
        query = "SELECT digest, size FROM blocks WHERE owner = ? AND digest = ?"
        return dict(row for digest in digests for row in self._store.rows(query, owner, digest))

    def add_blocks(self, owner: str, blocks: Iterable[bytes], now: float) -> None:
        """Raises NoRoom."""
        new = {snapshots.digest(block): block for block in blocks}
        for known in self.sizes(owner, list(new)):
            del new[known]
        self._make_room(owner, sum(map(len, new.values())), now)
        with self._store.transaction():
            for digest, block in new.items():
                self._store.rows(
                    "INSERT INTO blocks (owner, digest, size, stored_at) VALUES (?, ?, ?, ?)",
                    *(owner, digest, len(block), now),
                )
                self._store.rows("INSERT INTO contents VALUES (last_insert_rowid(), ?)", block)

    def add(self, owner: str, manifest: Manifest, now: float) -> bool:
        """Returns whether all of its blocks were there, without which it is not added."""
        packed = zlib.compress(manifest.SerializeToString(), 1)
        self._make_room(owner, len(packed), now)
        digests = snapshots.blocks_of(manifest)
        if len(self.sizes(owner, digests)) < len(digests):
            return False
        with self._store.transaction():
            row = owner, snapshots.id_of(manifest), now, packed
            self._store.rows("INSERT INTO snapshots VALUES (?, ?, ?, ?)", *row)
            self._count_uses(owner, digests, 1)
        return True

    def read(self, owner: str, digests: Iterable[bytes]) -> Iterator[list[bytes]]:
        """In batches that each fit a message."""
        query = (
            "SELECT data FROM blocks JOIN contents USING (number) WHERE owner = ? AND digest = ?"
        )
        return snapshots.batches(
            data for digest in digests for (data,) in self._store.rows(query, owner, digest)
        )

    def collect(self, now: float) -> None:
        """Drop some of what no kept job needs."""
        for owner, snapshot_id in self._store.rows(
            f"SELECT owner, id FROM snapshots WHERE used_at < ? AND NOT EXISTS ({_NEEDED}) LIMIT ?",
            *(now - UNCLAIMED_S, COLLECTED_SNAPSHOTS),
        ):
            self._drop(owner, snapshot_id, now)
        self._drop_blocks(now)

    def bytes_of(self, owner: str) -> int:
        ((total,),) = self._store.rows(
            "SELECT (SELECT total(size) FROM blocks WHERE owner = ?) "
            "+ (SELECT total(length(manifest)) FROM snapshots WHERE owner = ?)",
            *(owner, owner),
        )
        return int(total)

    def _make_room(self, owner: str, size: int, now: float) -> None:
        while self.bytes_of(owner) + size > USER_BYTES:
            oldest = self._store.rows(
                "SELECT id FROM snapshots WHERE owner = ? "
                f"AND NOT EXISTS ({_NEEDED} AND NOT ended) "
                f"AND (used_at < ? OR EXISTS ({_NEEDED})) ORDER BY used_at LIMIT 1",
                *(owner, now - UNCLAIMED_S),
            )
            if not oldest:
                raise NoRoom
            self._drop(owner, oldest[0][0], now)

    def _drop(self, owner: str, snapshot_id: str, now: float) -> None:
        digests = snapshots.blocks_of(self.manifest(owner, snapshot_id) or Manifest())
        with self._store.transaction():
            self._store.rows("DELETE FROM snapshots WHERE owner = ? AND id = ?", owner, snapshot_id)
            self._count_uses(owner, digests, -1)
        self._drop_blocks(now)

    def _count_uses(self, owner: str, digests: Iterable[bytes], change: int) -> None:
        # Once a block has been in a snapshot, no upload is waiting to claim it.
        query = "UPDATE blocks SET uses = uses + ?, stored_at = 0 WHERE owner = ? AND digest = ?"
        for digest in digests:
            self._store.rows(query, change, owner, digest)

    def _drop_blocks(self, now: float) -> None:
        unused = (
            "SELECT number FROM blocks WHERE uses = 0 AND stored_at < ? ORDER BY number LIMIT ?"
        )
        with self._store.transaction():
            for table in ("contents", "blocks"):
                self._store.rows(
                    f"DELETE FROM {table} WHERE number IN ({unused})",
                    *(now - UNCLAIMED_S, COLLECTED_BLOCKS),
                )
