"""Saves on SIGUSR1, and saves and exits on SIGTERM. Each signal leaves a line in signals.RANK."""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ranks_job import start
from torch.utils.data import DataLoader


def train(rank, port=None):
    if port:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    if "alone" not in sys.argv:
        dist.init_process_group("gloo", rank=rank, world_size=2)
    heard = []

    def note(what):
        with open(f"signals.{rank}", "a") as file:
            print(what, file=file)

    def handle(number, frame):
        note(signal.Signals(number).name)
        heard.append(number)

    signal.signal(signal.SIGUSR1, handle)
    signal.signal(signal.SIGTERM, handle)
    # A forked worker has the handlers too, and would add lines if it were signalled.
    loader = DataLoader(range(10**9), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    next(batches)
    Path(f"ready.{rank}").touch()
    while signal.SIGTERM not in heard:
        torch.ones(4).add(next(batches))
        time.sleep(0.02)
    # Rank 0 has the checkpoint to write, so a launcher sees rank 1 fail while rank 0 still works.
    for _ in range(100 if rank == 0 else 0):
        next(batches)
        time.sleep(0.02)
    note("saved")
    sys.exit(128 + signal.SIGTERM)


if __name__ == "__main__":
    start(train)
