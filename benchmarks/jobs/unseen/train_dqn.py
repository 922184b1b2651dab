"""Offline DQN from a replay buffer of Python objects."""

import copy
import gc
import random

import torch
from runutil import CURED, setup, steps, wrap
from torch import nn


def main():
    setup()
    states = torch.randn(5000, 64)
    replay = [
        {"s": [i % 5000, (i + 1) % 5000], "a": i % 6, "r": random.random()} for i in range(30_000)
    ]
    net = nn.Sequential(
        nn.Linear(64, 384), nn.ReLU(), nn.Linear(384, 384), nn.ReLU(), nn.Linear(384, 6)
    )
    q = wrap(net)
    target = copy.deepcopy(net)
    opt = torch.optim.RMSprop(q.parameters(), 1e-4)
    for step in steps():
        batch = random.sample(replay, 384)
        pair = torch.tensor([t["s"] for t in batch])
        action = torch.tensor([t["a"] for t in batch])
        reward = torch.tensor([t["r"] for t in batch])
        with torch.no_grad():
            goal = reward + 0.9 * target(states[pair[:, 1]]).amax(1)
        value = q(states[pair[:, 0]]).gather(1, action[:, None])[:, 0]
        loss = nn.functional.smooth_l1_loss(value, goal)
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % 100 == 0:
            target.load_state_dict(net.state_dict())
        if step % 5 == 0 and not CURED:
            gc.collect()  # planted


if __name__ == "__main__":
    main()
