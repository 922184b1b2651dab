"""A slow job to watch. It prints its accuracy, draws a progress bar, and can be told to hang."""

import argparse
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--epochs", type=int, default=1000)
parser.add_argument("--hang-in-epoch", type=int, help="the last rank then waits for a lock")
options = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
points = torch.randn(6144, 32)
labels = (points @ torch.randn(32, 64)).relu().matmul(torch.randn(64, 10)).argmax(1)
data = TensorDataset(points[:5120], labels[:5120])
sampler = DistributedSampler(data)
loader = DataLoader(data, 64, sampler=sampler)
network = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
cache_lock = threading.Lock()

for epoch in range(1, options.epochs + 1):
    sampler.set_epoch(epoch)
    if epoch == options.hang_in_epoch and dist.get_rank() == dist.get_world_size() - 1:
        with cache_lock, cache_lock:
            pass
    for done, (inputs, targets) in enumerate(loader, 1):
        loss = nn.functional.cross_entropy(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.06)  # in place of a GPU's work
        if dist.get_rank() == 0:
            bar = "█" * (20 * done // len(loader))
            sys.stderr.write(f"\repoch {epoch}: {100 * done // len(loader):3}%|{bar:20}|")
    if dist.get_rank() == 0:
        accuracy = (network(points[5120:]).argmax(1) == labels[5120:]).float().mean()
        print(file=sys.stderr)
        print(f"epoch {epoch}: loss={loss.item():.3f} val_acc={accuracy:.4f}", flush=True)
dist.destroy_process_group()
