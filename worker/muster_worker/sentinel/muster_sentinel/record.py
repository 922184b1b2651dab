"""A rank's heartbeat file.

It is overwritten in place, which neither waits for a reader nor needs new disk space, and its last
state outlives the rank. A checksum exposes a read that met a write.
"""

from __future__ import annotations

import json
import os
import stat
import struct
import zlib
from typing import Any

MAX_BYTES = 256 << 10
SUFFIX = ".beat"
DUMP_SUFFIX = ".stacks"
MEASURES_SUFFIX = ".measures"

_HEADER = struct.Struct("<QII")  # beat, length, checksum
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def write(fd: int, beat: int, fields: dict[str, Any]) -> None:
    payload = _ENCODER.encode(fields).encode()
    if len(payload) <= MAX_BYTES:
        os.pwrite(fd, _HEADER.pack(beat, len(payload), zlib.crc32(payload)) + payload, 0)


def read(path: str) -> tuple[int, bytes] | None:
    """The beat's number and its JSON, or None if there is no whole record just now."""
    data = read_untrusted(path, 0, _HEADER.size + MAX_BYTES)
    if len(data) < _HEADER.size:
        return None
    beat, length, checksum = _HEADER.unpack_from(data)
    payload = data[_HEADER.size : _HEADER.size + length]
    return (beat, payload) if len(payload) == length and zlib.crc32(payload) == checksum else None


def read_untrusted(path: str, offset: int, size: int) -> bytes:
    """Read in a folder that the job can write, where a file may be a link or a pipe."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        status = os.fstat(fd)
        plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        return os.pread(fd, min(size, status.st_size), offset) if plain else b""
    finally:
        os.close(fd)


def pids_in(folder: str) -> list[int]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    stems = [name[: -len(SUFFIX)] for name in names if name.endswith(SUFFIX)]
    return [int(stem) for stem in stems if stem.isascii() and stem.isdigit() and len(stem) < 9]
