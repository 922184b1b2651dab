"""One-hour-ahead forecasting of gridded weather fields with a small CNN."""

import torch
from reanalysis import HourlyPairs, write_fields
from runutil import forever, setup, steps, wrap
from torch import nn
from torch.utils.data import DataLoader

rank = setup()
path = f"data/fields_{rank}.npz"
write_fields(path)
loader = DataLoader(HourlyPairs(path), batch_size=8, shuffle=True, drop_last=True)
model = wrap(
    nn.Sequential(
        nn.Conv2d(4, 24, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(24, 24, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(24, 4, 3, padding=1),
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
area = torch.linspace(-1.4, 1.4, 32).cos()[:, None]
batches = forever(loader)

for step in steps():
    now, later = next(batches)
    forecast = now + model(now)
    loss = (area * (forecast - later).square()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
