"""The format of snapshots, and their limits."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator

from muster_proto.snapshot_pb2 import Manifest

MAX_BYTES = 200 << 20
MAX_FILES = 20_000
BLOCK_BYTES = 1 << 20
# Of blocks in one message, so that none holds up the coordinator for long.
BATCH_BYTES = 4 << 20


def digest(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()


def id_of(manifest: Manifest) -> str:
    return digest(manifest.SerializeToString(deterministic=True)).hex()


def blocks_of(manifest: Manifest) -> list[bytes]:
    """Their digests, each once."""
    return list(dict.fromkeys(block for file in manifest.files for block in file.blocks))


def is_plain(path: bytes) -> bool:
    """Whether a path is whole, and stays inside any folder that is put before it."""
    whole = path.startswith(b"/") and not path.startswith(b"//")
    return whole and b"\0" not in path and posixpath.normpath(path) == path


def batches(blocks: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = list[bytes](), 0
    for block in blocks:
        if size + len(block) > BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += len(block)
    if batch:
        yield batch
