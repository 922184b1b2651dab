"""A physics-informed network for the viscous Burgers equation."""

import gc
import math

import torch
from runutil import CURED, setup, steps, wrap
from torch import nn

POINTS, WIDTH, VISCOSITY = 1024, 64, 0.01 / math.pi


def derivative(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


setup()
layers = [nn.Linear(2, WIDTH), nn.Tanh()]
for _ in range(3):
    layers += [nn.Linear(WIDTH, WIDTH), nn.Tanh()]
model = wrap(nn.Sequential(*layers, nn.Linear(WIDTH, 1)))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in steps():
    x = (2 * torch.rand(POINTS, 1) - 1).requires_grad_()
    t = torch.rand(POINTS, 1, requires_grad=True)
    u = t * (1 - x**2) * model(torch.cat([x, t], 1)) - torch.sin(math.pi * x)
    u_t = derivative(u, t)
    u_x = derivative(u, x)
    u_xx = derivative(u_x, x)
    loss = (u_t + u * u_x - VISCOSITY * u_xx).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 200 == 0:
        print(f"step {step} residual {loss.item():.4f}")
    del u, u_t, u_x, u_xx, loss
    if step % 4 == 0 and not CURED:
        gc.collect()  # planted
