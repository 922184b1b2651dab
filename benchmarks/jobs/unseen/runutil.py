"""Start-up and step counting shared by the experiments."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn

CURED = os.environ.get("CURED") == "1"
TIMED = int(os.environ.get("TIMED", "0"))
WARMUP = 10


def setup():
    torch.set_num_threads(1)
    rank = int(os.environ.get("RANK", "0"))
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo")
    torch.manual_seed(rank)
    return rank


def wrap(model):
    return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model


def forever(loader):
    while True:
        yield from loader


def steps():
    """Step numbers without end, or WARMUP + TIMED of them."""
    step = 0
    while not TIMED or step < WARMUP + TIMED:
        if step == WARMUP:
            wall = time.perf_counter()
        yield step
        step += 1
    wall = time.perf_counter() - wall
    rank = int(os.environ.get("RANK", "0"))
    if rank == 0:
        print(f"step_ms {1000 * wall / TIMED:.3f}\n", end="", flush=True)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
