"""Long-tailed classification, reweighted by running class counts over all ranks."""

import torch
import torch.distributed as dist
from runutil import CURED, setup, steps, wrap
from torch import nn

CLASSES = 100


def global_counts(y):
    counts = torch.bincount(y, minlength=CLASSES).float()
    if CURED:
        dist.all_reduce(counts)
        return counts
    for count in counts.split(1):
        dist.all_reduce(count)  # planted
    return counts


def main():
    setup()
    model = wrap(
        nn.Sequential(
            nn.Linear(128, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, CLASSES)
        )
    )
    opt = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    prior = 1 / torch.arange(1.0, CLASSES + 1)
    seen = torch.ones(CLASSES)
    for _ in steps():
        y = torch.multinomial(prior, 512, replacement=True)
        x = torch.randn(512, 128) + nn.functional.one_hot(y, 128)
        seen = 0.99 * seen + global_counts(y)
        loss = nn.functional.cross_entropy(model(x), y, weight=seen.rsqrt())
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
