"""Appending the output to the file of --output.

A process of the owner's does it, so that their quota and permissions hold, and so that it can be
killed if the file blocks. It is a fork, since the owner may have no right to Muster's interpreter.
"""

import mmap
import os
import signal
import struct
from collections.abc import Callable

from muster_worker.shim.logfile import gap_note
from muster_worker.shim.messages import Lost

# Shared with the fork: the bytes of output that it has written, its latest errno, and whether
# closing the file failed.
_PROGRESS = struct.Struct("<qi?")


class Copier:
    def __init__(self, path: str, become_owner: Callable[[], None]) -> None:
        self._path = path
        self._progress = mmap.mmap(-1, _PROGRESS.size)
        reader, self.pipe = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                signal.set_wakeup_fd(-1)
                os.dup2(reader, 0)
                os.closerange(3, os.sysconf("SC_OPEN_MAX"))
                become_owner()
                self._copy()
            finally:
                os._exit(0)
        os.close(reader)

    def lost(self, offered_bytes: int) -> Lost | None:
        """Once the process has ended or been given up."""
        written, number, unsure = _PROGRESS.unpack(self._progress)
        if written >= offered_bytes and not unsure:
            return None
        why = os.strerror(number) if number else "writing blocked or was stopped"
        return Lost(path=self._path, bytes=0 if unsure else offered_bytes - written, reason=why)

    def _copy(self) -> None:
        """It goes on after a failure, since there may be room again later."""
        file, written, untold, number = -1, 0, 0, 0
        while data := os.read(0, 1 << 16):
            try:
                if file < 0:
                    file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                if untold:
                    note = b"\n" + gap_note(untold, os.strerror(number))
                    while note:
                        note = note[os.write(file, note) :]
                    untold = 0
                while data:
                    count = os.write(file, data)
                    written, data = written + count, data[count:]
            except OSError as error:
                untold, number = untold + len(data), error.errno or 0
            _PROGRESS.pack_into(self._progress, 0, written, number, False)
        try:
            if file >= 0:
                os.close(file)
        except OSError as error:  # NFS may tell of a full disk only now
            _PROGRESS.pack_into(self._progress, 0, written, error.errno or 0, True)
