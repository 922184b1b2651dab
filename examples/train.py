"""A small, correct DistributedDataParallel job. It knows nothing of Muster."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def set_up(on_cpu: bool) -> torch.device:
    if on_cpu or not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="stay off the GPUs, if there are any")
    options = parser.parse_args()
    device = set_up(options.cpu)

    torch.manual_seed(0)
    points = torch.randn(4096, 16)
    data = TensorDataset(points, (points @ torch.randn(16, 4)).argmax(1))
    sampler = DistributedSampler(data)
    network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(data, 32, sampler=sampler):
            loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
