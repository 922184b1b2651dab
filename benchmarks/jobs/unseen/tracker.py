"""Latest metrics in a file, which a background thread mirrors to slow storage."""

import fcntl
import json
import os
import threading
import time


class Tracker:
    def __init__(self, rank, locking):
        self.rank, self.locking = rank, locking
        self.fd = os.open("metrics.txt", os.O_RDWR | os.O_CREAT, 0o644)
        if rank == 0:
            threading.Thread(target=self.mirror, daemon=True).start()

    def mirror(self):
        fd = os.open("metrics.txt", os.O_RDONLY)
        while True:
            fcntl.flock(fd, fcntl.LOCK_EX)
            self.mirrored = os.pread(fd, 4096, 0)
            time.sleep(0.045)  # stands in for the upload
            fcntl.flock(fd, fcntl.LOCK_UN)
            time.sleep(0.004)

    def log(self, **values):
        row = json.dumps(values).ljust(127).encode() + b"\n"
        if self.locking:
            fcntl.flock(self.fd, fcntl.LOCK_EX)  # planted
        os.pwrite(self.fd, row, 128 * self.rank)
        fcntl.flock(self.fd, fcntl.LOCK_UN)
