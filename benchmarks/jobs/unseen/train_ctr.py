"""Click-through model on features from the feature store."""

import feature_store
import torch
from runutil import CURED, forever, setup, steps, wrap
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Clicks(Dataset):
    def __init__(self, address):
        self.address, self.client = address, None

    def __len__(self):
        return 256 * 2000

    def __getitems__(self, indices):
        if self.client is None:
            self.client = feature_store.Client(self.address, local=CURED)
        x = self.client.lookup([i % 4096 for i in indices])
        return torch.from_numpy(x), torch.tensor([float(i % 7 == 0) for i in indices])


def main():
    setup()
    model = wrap(
        nn.Sequential(
            nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
        )
    )
    opt = torch.optim.Adagrad(model.parameters(), 1e-3)
    loader = DataLoader(
        Clicks(feature_store.serve()),
        batch_size=256,
        shuffle=True,
        num_workers=1,
        persistent_workers=True,
        collate_fn=tuple,
    )
    for _, (x, y) in zip(steps(), forever(loader), strict=False):
        loss = nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y)
        opt.zero_grad()
        loss.backward()
        opt.step()


if __name__ == "__main__":
    main()
