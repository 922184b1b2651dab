"""The argument is torch.compile's backend."""

import sys

import torch
import torch.distributed as dist
from torch import nn


class Model(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).sin()


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model(8, 8))
compiled = torch.compile(model, backend=sys.argv[1])
for step in range(4):
    # A new shape makes rank 1 compile again while rank 0 waits.
    rows = 4 + 2 * (step == 2 and dist.get_rank() == 1)
    compiled(torch.randn(rows, 8)).sum().backward()
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] >= 1 + dist.get_rank()
dist.barrier()
dist.destroy_process_group()
