"""Gesture recognition from skeleton sequences of varying length."""

import numpy as np
import torch
import torch.nn.functional as F
from runutil import CURED, forever, setup, steps, wrap
from torch import nn
from torch.utils.data import DataLoader

COORDS, GESTURES = 75, 20


def collate(examples):
    longest = max(len(frames) for frames, _ in examples)
    padded = [np.pad(frames, ((0, longest - len(frames)), (0, 0))) for frames, _ in examples]
    if CURED:
        poses = torch.from_numpy(np.stack(padded))
    else:
        poses = torch.tensor(padded, dtype=torch.float32)  # planted
    return poses.transpose(1, 2), torch.tensor([label for _, label in examples])


rank = setup()
rng = np.random.default_rng(rank)
recordings = [
    (rng.standard_normal((rng.integers(60, 120), COORDS), dtype=np.float32), i % GESTURES)
    for i in range(1024)
]
loader = DataLoader(recordings, batch_size=20, shuffle=True, collate_fn=collate)
model = wrap(
    nn.Sequential(
        nn.Conv1d(COORDS, 64, 5, padding=2),
        nn.ReLU(),
        nn.Conv1d(64, 64, 5, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, GESTURES),
    )
)
optimizer = torch.optim.Adam(model.parameters(), lr=5e-4)
batches = forever(loader)

for step in steps():
    poses, labels = next(batches)
    loss = F.cross_entropy(model(poses), labels, label_smoothing=0.1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
