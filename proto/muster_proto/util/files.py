"""Reading and replacing small files whole."""

import os
from pathlib import Path


class FileError(Exception):
    """The file is at fault, and the message says where."""


def read_whole(path: Path | str, max_bytes: int) -> bytes:
    """Raises FileError."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > max_bytes:
        raise FileError(f"{path} is larger than {max_bytes >> 20} MiB")
    return raw


def replace_whole(path: Path, text: str, *, secret: bool = False) -> None:
    """All or nothing. A `secret` is private, and synced, since it cannot be made again."""
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    mode = 0o600 if secret else 0o666
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(text.encode())
            if secret:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
