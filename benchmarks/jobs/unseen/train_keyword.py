"""Keyword spotting on raw audio, augmented with room reverberation and noise."""

import numpy as np
import torch
import torch.nn.functional as F
from runutil import CURED, forever, setup, steps, wrap
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Utterances(Dataset):
    def __init__(self, count=2048, samples=8000, taps=2400):
        self.rng = np.random.default_rng(0)
        self.clips = self.rng.standard_normal((count, samples), dtype=np.float32)
        self.labels = self.rng.integers(12, size=count)
        self.rooms = self.rng.standard_normal((20, taps)) * np.exp(-np.linspace(0, 6, taps))

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        clip = self.clips[index]
        room = self.rooms[self.rng.integers(len(self.rooms))]
        if CURED:
            wet = np.fft.irfft(np.fft.rfft(clip, 12288) * np.fft.rfft(room, 12288))
        else:
            wet = np.convolve(clip, room)  # planted
        wet = wet[: len(clip)]
        wet = wet / np.abs(wet).max() + 0.02 * self.rng.random(len(clip))
        return wet.astype(np.float32)[None], self.labels[index]


setup()
loader = DataLoader(Utterances(), 16, shuffle=True, num_workers=1, persistent_workers=True)
model = wrap(
    nn.Sequential(
        nn.Conv1d(1, 32, 80, stride=16),
        nn.ReLU(),
        nn.Conv1d(32, 64, 9, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(64, 12),
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = forever(loader)

for step in steps():
    audio, labels = next(batches)
    loss = F.cross_entropy(model(audio), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f}")
