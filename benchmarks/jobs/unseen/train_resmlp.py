"""Residual MLP, with gradient statistics for a stability study."""

import torch
from gradwatch import GradWatch
from runutil import CURED, setup, steps, wrap
from torch import nn


class Block(nn.Module):
    def __init__(self, d):
        super().__init__()
        self.net = nn.Sequential(
            nn.LayerNorm(d), nn.Linear(d, 2 * d), nn.GELU(), nn.Linear(2 * d, d)
        )

    def forward(self, x):
        return x + self.net(x)


def main():
    setup()
    net = nn.Sequential(*[Block(128) for _ in range(4)], nn.Linear(128, 10))
    GradWatch(net, percentiles=not CURED)
    model = wrap(net)
    opt = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in steps():
        x = torch.randn(320, 128)
        loss = nn.functional.cross_entropy(model(x), x[:, :10].argmax(1))
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
