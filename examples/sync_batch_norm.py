"""DDP is slower than expected, because every normalisation layer talks to the other ranks."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from train import set_up


class SyncMean(nn.Module):
    """Stands in for SyncBatchNorm, which runs only on GPUs."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        total = rows.detach().mean(0)
        dist.all_reduce(total)
        return rows - total / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="normalise within each rank")
    options = parser.parse_args()
    device = set_up(on_cpu=False)

    synchronised = nn.SyncBatchNorm if device.type == "cuda" else SyncMean
    norm = nn.BatchNorm1d if options.fixed else synchronised
    layers = [layer for _ in range(24) for layer in (nn.Linear(64, 64), norm(64), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    for _ in range(80):
        optimizer.zero_grad()
        rows = torch.randn(64, 64, device=device)
        (model(rows) - rows).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
