"""DDP that draws on every random generator. The argument names the output."""

import random
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 256

    def __getitem__(self, index):
        return torch.randn(32) + random.random() + index / 256


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    random.seed(dist.get_rank())
    layers = nn.Linear(32, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.Adam(model.parameters())
    sampler = DistributedSampler(Noisy())
    workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    loader = DataLoader(Noisy(), 8, sampler=sampler, **workers)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in loader:
            (model(batch) - random.random()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    with open(f"{sys.argv[1]}.{dist.get_rank()}", "w") as file:
        file.write(repr({name: value.tolist() for name, value in model.state_dict().items()}))
    dist.barrier()
    dist.destroy_process_group()
