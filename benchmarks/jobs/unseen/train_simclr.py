"""Contrastive pre-training with live metrics."""

import torch
import torch.nn.functional as F
from runutil import CURED, setup, steps, wrap
from torch import nn
from tracker import Tracker


def main():
    rank = setup()
    tracker = Tracker(rank, locking=not CURED)
    model = wrap(
        nn.Sequential(
            nn.Linear(128, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 64)
        )
    )
    opt = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in steps():
        x = torch.randn(224, 128).repeat(2, 1)
        a, b = F.normalize(model(x + torch.randn_like(x))).chunk(2)
        loss = F.cross_entropy(a @ b.T / 0.2, torch.arange(len(a)))
        opt.zero_grad()
        loss.backward()
        opt.step()
        tracker.log(step=step, loss=loss.item())


if __name__ == "__main__":
    main()
