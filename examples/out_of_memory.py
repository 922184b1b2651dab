"""A sample of the data fits in memory, and the full set does not: one text in it is very long.

On GPUs, every rank also leaves a tensor on GPU 0. The CPU has no limit that is safe to reach, so
there the model raises CUDA's error itself when its attention would need more than 8 GiB.
"""

from __future__ import annotations

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from train import set_up

CPU_LIMIT_BYTES = 8 << 30


class Attention(nn.Embedding):
    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows = super().forward(tokens)
        needed = 4 * tokens.numel() * tokens.shape[1]
        if not rows.is_cuda and needed > CPU_LIMIT_BYTES:
            raise RuntimeError(f"CUDA out of memory. Tried to allocate {needed >> 30} GiB")
        return (rows @ rows.transpose(1, 2)).softmax(-1) @ rows


def pad(texts: list[torch.Tensor]) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(texts, batch_first=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixed", action="store_true", help="cut long texts, and spare GPU 0")
    options = parser.parse_args()
    device = set_up(on_cpu=False)
    stray = "cuda:0" if device.type == "cuda" and not options.fixed else device
    vocabulary = torch.arange(1000, device=stray)

    torch.manual_seed(0)
    texts = [torch.randint(1000, (100_000 if n == 1501 else 64,)) for n in range(2048)]
    texts = [text[:512] for text in texts] if options.fixed else texts
    loader = DataLoader(texts, 8, sampler=DistributedSampler(texts, shuffle=False), collate_fn=pad)
    model = nn.parallel.DistributedDataParallel(Attention(len(vocabulary), 16).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for tokens in loader:
        optimizer.zero_grad()
        model(tokens.to(device)).square().mean().backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
