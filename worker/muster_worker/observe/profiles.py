"""Ringing for a profile, and reading what the ranks record. The job can write to their folder."""

import contextlib
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import json_format

from muster_proto.profile_pb2 import ProfileOrder, RankRecording, Timeline
from muster_worker.sentinel.muster_sentinel import profiling, record

MAX_LOADERS = 256
MAX_LOADERS_BYTES = 4 << 20

_UNREADABLE = (ValueError, TypeError, OverflowError, RecursionError, json_format.ParseError)


class ProfileFiles:
    def __init__(self, folder: Path, order: ProfileOrder) -> None:
        self._folder, self._order = folder, order

    @contextlib.contextmanager
    def ringing(self) -> Iterator[None]:
        """The ranks and their loader workers record for as long as this lasts. Raises OSError."""
        order, path = self._order, self._folder / profiling.ORDER
        path.unlink(missing_ok=True)
        with path.open("x") as file:  # which follows no link
            os.fchmod(file.fileno(), 0o644)
            json.dump({"id": order.id, "steps": order.steps, "max_events": order.max_events}, file)
        bell = os.open(self._folder / profiling.BELL, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not stat.S_ISFIFO(os.fstat(bell).st_mode):
                raise OSError("the job has replaced its bell")
            yield
        finally:
            os.close(bell)

    def has_begun(self, pid: int) -> bool:
        return os.path.lexists(self._path(pid, profiling.BEGUN_SUFFIX))

    def has_answered(self, pid: int) -> bool:
        return os.path.lexists(self._path(pid, profiling.RECORDING_SUFFIX))

    def read(self, pid: int) -> RankRecording:
        path = self._path(pid, profiling.RECORDING_SUFFIX)
        try:
            fields = json.loads(record.read_untrusted(path, 0, profiling.MAX_RECORDING_BYTES))
            found = json_format.ParseDict(fields, RankRecording(), ignore_unknown_fields=True)
        except _UNREADABLE:
            return RankRecording(declined="the recording is unreadable or too large")
        room = MAX_LOADERS_BYTES
        loaders = self._folder.glob(f"{self._order.id}.{pid}.*{profiling.LOADER_SUFFIX}")
        for loader in sorted(loaders)[:MAX_LOADERS]:
            data = record.read_untrusted(str(loader), 0, min(profiling.MAX_LOADER_BYTES, room))
            room -= len(data)
            found.loaders.append(_timeline(data))
        return found

    def clear(self) -> None:
        """Of earlier profiles too, which ranks may have answered late."""
        suffixes = profiling.BEGUN_SUFFIX, profiling.RECORDING_SUFFIX, profiling.LOADER_SUFFIX
        with contextlib.suppress(OSError):
            for path in self._folder.iterdir():
                if path.name.endswith(suffixes):
                    path.unlink()

    def _path(self, pid: int, suffix: str) -> str:
        return f"{self._folder}/{self._order.id}.{pid}{suffix}"


def _timeline(data: bytes) -> Timeline:
    """Up to the first line that is not whole."""
    timeline = Timeline()
    with contextlib.suppress(*_UNREADABLE):
        for line in data.splitlines():
            part = json_format.ParseDict(json.loads(line), Timeline(), ignore_unknown_fields=True)
            timeline.MergeFrom(part)
    return timeline
