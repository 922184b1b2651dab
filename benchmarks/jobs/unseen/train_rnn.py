"""A hand-written recurrent forecaster."""

import torch
from runutil import CURED, setup, steps
from torch import nn


class Forecaster(nn.Module):
    def __init__(self, d=96):
        super().__init__()
        self.inp, self.rec, self.out = nn.Linear(8, d), nn.Linear(d, d), nn.Linear(d, 1)

    def forward(self, x):
        u = self.inp(x)
        if CURED:  # noqa: SIM108 (the planted line must stand alone)
            frames = u.unbind(1)
        else:
            frames = [u[:, t] for t in range(u.shape[1])]  # planted
        h, hidden = torch.zeros_like(frames[0]), []
        for frame in frames:
            h = torch.tanh(frame + self.rec(h))
            hidden.append(h)
        return self.out(torch.stack(hidden, 1))[..., 0]


def main():
    setup()
    model = Forecaster()
    opt = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in steps():
        x = torch.randn(32, 200, 8)
        loss = nn.functional.mse_loss(model(x), x[..., 0].roll(2, 1))
        opt.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()


if __name__ == "__main__":
    main()
