"""More GPUs bring no speed, because every rank reads a whole file for each of its samples."""

import argparse
import io

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from train import set_up


class Archive(Dataset):
    def __init__(self, keep_open: bool) -> None:
        file = io.BytesIO()
        torch.save(torch.randn(1024, 4096, generator=torch.Generator().manual_seed(0)), file)
        self.saved = file.getvalue()
        self.rows = self.read() if keep_open else None

    def read(self) -> torch.Tensor:
        return torch.load(io.BytesIO(self.saved))

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.read() if self.rows is None else self.rows)[index].clone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="read the file once")
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()
    device = set_up(on_cpu=False)

    data = Archive(keep_open=options.fixed)
    batch = max(16 // dist.get_world_size(), 1)
    loader = DataLoader(data, batch, sampler=DistributedSampler(data), num_workers=options.workers)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4096, 16).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    for rows in loader:
        optimizer.zero_grad()
        model(rows.to(device)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
