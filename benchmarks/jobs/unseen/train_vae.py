"""VAE with a rolling compressed checkpoint."""

import io
import lzma

import torch
from runutil import CURED, setup, steps, wrap
from torch import nn


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 64))
        self.dec = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 256))

    def forward(self, x):
        mu, logvar = self.enc(x).chunk(2, 1)
        z = mu + torch.randn_like(mu) * (0.5 * logvar).exp()
        kl = 0.5 * (mu**2 + logvar.exp() - logvar - 1).mean()
        return (self.dec(z) - x).pow(2).mean() + 0.1 * kl


def save(model):
    buf = io.BytesIO()
    torch.save(model.state_dict(), buf)
    blob = buf.getvalue()
    if not CURED:
        blob = lzma.compress(blob)  # planted
    return blob


def main():
    rank = setup()
    data = torch.randn(8192, 256)
    model = wrap(VAE())
    opt = torch.optim.Adam(model.parameters(), 1e-3)
    last_good = None  # kept in memory, written out only if the run diverges
    for step in steps():
        loss = model(data[torch.randint(len(data), (768,))])
        opt.zero_grad()
        loss.backward()
        opt.step()
        if not loss.isfinite() and last_good:
            with open("vae_last_good.ckpt", "wb") as f:
                f.write(last_good)
            raise SystemExit("diverged")
        if rank == 0 and step % 8 == 7:
            last_good = save(model)


if __name__ == "__main__":
    main()
