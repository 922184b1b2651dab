"""What a service keeps in an attempt's folder from just before the launch, for the next worker."""

import contextlib
import json
import os
from pathlib import Path

from google.protobuf.message import DecodeError

from muster_proto.node_pb2 import Assignment, AttemptStatus, LaunchRecord
from muster_proto.util.files import replace_whole

FILE = "launch"
# Apart from the record, which must never be rewritten.
USE_FILE = "gpu-use.json"
_USE = "gpus_idle_total_s", "gpus_read_s", "gpus_busy_s"


def write(folder: Path, assignment: Assignment, status: AttemptStatus, shim: str) -> None:
    """On disk before anything starts, so that no later worker can start it again."""
    record = LaunchRecord(assignment=assignment, status=status, shim=shim)
    record.assignment.ClearField("spec")  # it holds the environment
    with open(folder / FILE, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(record.SerializeToString())
        file.flush()
        os.fsync(file.fileno())


def save_use(folder: Path, status: AttemptStatus) -> None:
    """For the accounts, which are not worth failing a job for."""
    with contextlib.suppress(OSError):
        replace_whole(folder / USE_FILE, json.dumps({key: getattr(status, key) for key in _USE}))


def read(folder: Path) -> LaunchRecord | None:
    try:
        record = LaunchRecord.FromString((folder / FILE).read_bytes())
    except (OSError, DecodeError):
        return None
    with contextlib.suppress(OSError, ValueError, TypeError):
        record.status.MergeFrom(AttemptStatus(**json.loads((folder / USE_FILE).read_text())))
    return record if record.shim else None


def read_all(scratch: Path) -> list[LaunchRecord]:
    return [record for folder in scratch.iterdir() if (record := read(folder))]
