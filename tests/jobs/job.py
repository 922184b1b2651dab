"""What the tests' training scripts share."""

import gc

import torch
import torch.distributed as dist
from plain_job import *  # noqa: F403
from torch.nn.parallel import DistributedDataParallel

gc.freeze()  # or each rank's exit spends half a second on searching torch for garbage


def join(**options):
    dist.init_process_group("gloo", **options)
    dist.barrier()


def ddp(*layers):
    return DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), *layers))


def train(model, steps=1):
    for _ in range(steps):
        model(torch.randn(8, 4)).sum().backward()


def leave():
    dist.barrier()
    dist.destroy_process_group()
