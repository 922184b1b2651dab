"""A denoising diffusion model of robot trajectories."""

import torch
import torch.nn.functional as F
from callbacks import ExportWeights, PrintLoss
from runutil import setup, steps, wrap
from torch import nn

DIM, WIDTH, LEVELS, BATCH = 128, 512, 1000, 192


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = nn.Embedding(LEVELS, WIDTH)
        self.enter = nn.Linear(DIM, WIDTH)
        self.middle = nn.Linear(WIDTH, WIDTH)
        self.leave = nn.Linear(WIDTH, DIM)

    def forward(self, x, level):
        h = F.silu(self.enter(x) + self.level(level))
        h = h + F.silu(self.middle(h))
        return self.leave(h)


rank = setup()
paths = torch.randn(4096, DIM).cumsum(1) / DIM**0.5
signal = torch.cumprod(1 - torch.linspace(1e-4, 0.02, LEVELS), 0)
model = wrap(Denoiser())
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
hooks = [PrintLoss(200), ExportWeights("exports", every=5)] if rank == 0 else []

for step in steps():
    clean = paths[torch.randint(len(paths), (BATCH,))]
    level = torch.randint(LEVELS, (BATCH,))
    noise = torch.randn_like(clean)
    kept = signal[level, None]
    loss = F.mse_loss(model(kept.sqrt() * clean + (1 - kept).sqrt() * noise, level), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for hook in hooks:
        hook.on_step_end(step, model, loss)
