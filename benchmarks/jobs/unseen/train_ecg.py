"""1-D CNN for heartbeat classes."""

import torch
from ecg_data import Beats
from runutil import CURED, forever, setup, steps
from torch import nn
from torch.utils.data import DataLoader


def main():
    setup()
    model = nn.Sequential(
        nn.Conv1d(1, 24, 9, 4),
        nn.ReLU(),
        nn.Conv1d(24, 64, 9, 2),
        nn.ReLU(),
        nn.Conv1d(64, 32, 5, 2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(32, 5),
    )
    opt = torch.optim.Adam(model.parameters(), 1e-3)
    loader = DataLoader(
        Beats(detrend=not CURED),
        batch_size=32,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
    )
    for _, (x, y) in zip(steps(), forever(loader), strict=False):
        loss = nn.functional.cross_entropy(model(x), y)
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
