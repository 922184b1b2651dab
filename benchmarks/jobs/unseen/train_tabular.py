"""Cell-type classifier on expression profiles."""

import numpy as np
import torch
from runutil import CURED, forever, setup, steps
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Cells(Dataset):
    def __init__(self, n=4096, genes=1024):
        rng = np.random.default_rng(0)
        self.x = rng.standard_normal((n, genes), dtype=np.float32)
        self.y = rng.integers(0, 12, n).tolist()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


def collate(items):
    rows, labels = zip(*items, strict=False)
    if CURED:  # noqa: SIM108 (the planted line must stand alone)
        x = torch.from_numpy(np.stack(rows))
    else:
        x = torch.tensor(rows)  # planted
    return x, torch.tensor(labels)


def main():
    setup()
    model = nn.Sequential(
        nn.Linear(1024, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 12)
    )
    opt = torch.optim.AdamW(model.parameters(), 1e-4)
    loader = DataLoader(Cells(), batch_size=256, shuffle=True, collate_fn=collate)
    for _, (x, y) in zip(steps(), forever(loader), strict=False):
        loss = nn.functional.cross_entropy(model(nn.functional.dropout(x, 0.3)), y)
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
