"""A training that is slow in whichever way the file "kind" names, and that times its slow line.

That line is marked with the kind. For each step, "truth.RANK" gets the kind, the time, and the
seconds that the line cost the training thread: its own, or those of the wait for a batch.
"""

import copy
import gc
import io
import json
import os
import queue
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCH = 8
NUMBERS = [n * 7919 % 100_003 for n in range(100_000)]
RECORDS = [{"step": n, "losses": [0.5] * 8} for n in range(1500)]
IMAGE = np.random.default_rng(0).random((400, 400))


class Samples(Dataset):
    def __init__(self, kind="", length=10**6):
        self.kind, self.length = kind, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.kind in ("forked", "epochs"):
            time.sleep(0.008)  # forked epochs
        if self.kind in ("spawned", "no-workers"):
            np.sort(IMAGE, axis=None)  # spawned no-workers
        return torch.ones(128)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            sum(n * n for n in range(60_000))  # iterable
            yield torch.ones(128)


def collate(samples):
    time.sleep(0.05)  # collate
    return torch.stack(samples)


def prefetched():
    ready = queue.Queue(2)

    def fill():
        while True:
            time.sleep(0.03)  # thread
            ready.put(torch.ones(BATCH, 128))

    threading.Thread(target=fill, daemon=True).start()
    while True:
        yield ready.get()


def batches(kind):
    loaders = {
        "forked": lambda: DataLoader(Samples(kind), BATCH, num_workers=2, persistent_workers=True),
        "epochs": lambda: DataLoader(Samples(kind, 20 * BATCH), BATCH, num_workers=1),
        "spawned": lambda: DataLoader(
            Samples(kind), 4 * BATCH, num_workers=1, multiprocessing_context="spawn"
        ),
        "iterable": lambda: DataLoader(Stream(), BATCH, num_workers=1),
        "collate": lambda: DataLoader(Samples(), BATCH, num_workers=1, collate_fn=collate),
        "thread": prefetched,
    }
    loader = loaders.get(kind, lambda: DataLoader(Samples(kind), BATCH))()
    while True:
        yield from loader


def slow_line(kind, step, rank, model):
    if kind == "sleep":
        time.sleep(0.01)  # sleep
    elif kind == "python":
        total = 0
        for n in range(60_000):
            total += n * n % 7  # python
    elif kind == "native":
        sorted(NUMBERS)  # native
    elif kind == "search":
        return -1 in NUMBERS * 8  # search
    elif kind == "logging":
        json.dump(RECORDS, io.StringIO())  # logging
    elif kind == "library":
        copy.deepcopy(RECORDS)  # library
    elif kind == "garbage":
        gc.collect()  # garbage
    elif kind == "checkpoint" and step % 40 == 0:
        [torch.save(model.state_dict(), io.BytesIO()) for _ in range(300)]  # checkpoint
    elif kind == "straggler" and rank == 1:
        time.sleep(0.03)  # straggler
    elif kind == "idle":
        time.sleep(0.012)  # idle
    return None


def main():
    rank, layers = int(os.environ["RANK"]), [torch.nn.Linear(512, 512) for _ in range(3)]
    model = torch.nn.Sequential(torch.nn.Linear(128, 512), *layers)
    if int(os.environ["WORLD_SIZE"]) > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    torch.set_num_threads(1)
    kind, step = None, 0
    with open(f"truth.{rank}", "w", buffering=1) as truth:
        while True:
            if (wanted := Path("kind").read_text()) != kind:
                kind, feed = wanted, batches(wanted)
            began = time.perf_counter()
            batch = next(feed)
            fed = time.perf_counter()
            slow_line(kind, step := step + 1, rank, model)
            ended = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            print(kind, time.time(), max(fed - began, ended - fed), file=truth)


if __name__ == "__main__":
    main()
