"""Particle-jet tagging with a deep MLP, tracking per-layer gradient norms across ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from runutil import CURED, setup, steps, wrap
from torch import nn

INPUTS, WIDTH, DEPTH, BATCH = 60, 96, 10, 192

rank = setup()
jets = torch.randn(16384, INPUTS)
flavours = (jets[:, :5] + torch.randn(len(jets), 5)).argmax(1)
layers = [nn.Linear(INPUTS, WIDTH)]
for _ in range(DEPTH):
    layers += [nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)]
model = wrap(nn.Sequential(*layers, nn.Linear(WIDTH, 5)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
running = {}


def average_across_ranks(stats):
    if not dist.is_initialized():
        return stats
    if CURED:
        packed = torch.stack(list(stats.values()))
        dist.all_reduce(packed)
        stats = dict(zip(stats, packed, strict=False))
    else:
        for value in stats.values():
            dist.all_reduce(value)  # planted
    return {name: value / dist.get_world_size() for name, value in stats.items()}


for step in steps():
    batch = torch.randint(len(jets), (BATCH,))
    loss = F.cross_entropy(model(jets[batch]), flavours[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    stats = {"loss": loss.detach().clone()}
    for name, weight in model.named_parameters():
        stats[f"grad/{name}"] = weight.grad.norm()
    for name, value in average_across_ranks(stats).items():
        running[name] = 0.98 * running.get(name, value.item()) + 0.02 * value.item()
    if rank == 0 and step % 200 == 0:
        print(f"step {step} loss {running['loss']:.3f}")
