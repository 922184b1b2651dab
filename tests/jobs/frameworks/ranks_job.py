"""Two ranks, from a launcher or, given `spawn`, from mp.spawn as in PyTorch's tutorials."""

import os
import socket
import sys

import torch
import torch.distributed as dist
from faults import misbehave


def train(rank, port=None):
    if port:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    for step in range(4):
        if step == 2:
            misbehave(rank)
        dist.all_reduce(torch.ones(4))
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {rank} trained")


def start(main):
    if "spawn" not in sys.argv:
        main(int(os.environ.get("RANK", 0)))
        return
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torch.multiprocessing.spawn(main, (port,), nprocs=2)


if __name__ == "__main__":
    start(train)
