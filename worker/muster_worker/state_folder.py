"""Whether a service's state folder can take another attempt."""

import os
import tempfile
from pathlib import Path

# For a shim's reserved events, the ranks' heartbeats and the first of the output.
NEEDED_BYTES = 512 << 10
NEEDED_FILES = 32


def fault_of(folder: Path, *, try_writing: bool = True) -> str:
    """Empty if it can. Only a write shows a quota, or a disk that fails."""
    try:
        space = os.statvfs(folder)
        if space.f_flag & os.ST_RDONLY:
            why = "the file system is read-only"
        # Ranks write there too, so the blocks that are reserved for root do not count.
        elif space.f_bavail * space.f_frsize < NEEDED_BYTES:
            why = "the disk is full"
        elif space.f_files and space.f_favail < NEEDED_FILES:
            why = "the disk is full: it has no more inodes"
        else:
            if try_writing:
                with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
                    trial.write(bytes(4096))
            return ""
    except OSError as error:
        why = error.strerror or str(error)
    return f"its worker cannot write in {folder}: {why}"
