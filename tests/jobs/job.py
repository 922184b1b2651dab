"""What the tests' training scripts share."""

import os  # noqa: I001
import signal, subprocess, sys, threading, time  # noqa: E401, F401
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ.get("RANK", 0))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def join(**options):
    dist.init_process_group("gloo", **options)
    dist.barrier()


def ddp(*layers):
    return DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), *layers))


def train(model, steps=1):
    for _ in range(steps):
        model(torch.randn(8, 4)).sum().backward()


def burn(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def tell(*words):
    """A line in one write, which another rank's cannot cut."""
    sys.stdout.write(" ".join(map(str, words)) + "\n")


def mark(name):
    """Leave a file for the test, with a line for each call."""
    with open(f"{name}.{RANK}", "a") as file:
        file.write("x\n")


def until(name):
    """Stay active until the test makes a file."""
    while not Path(name).exists():
        time.sleep(0.05)


def leave():
    dist.barrier()
    dist.destroy_process_group()
