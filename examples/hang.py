"""A job that hangs in silence under torchrun: one rank has a batch fewer than the others."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 4))
batches = torch.randn(9 if dist.get_rank() == 1 else 10, 32, 16)

for batch in batches:
    model(batch).square().mean().backward()
dist.barrier()
