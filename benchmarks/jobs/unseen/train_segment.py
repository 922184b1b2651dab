"""Land-cover segmentation of small multispectral tiles, with a running mean IoU."""

import torch
import torch.nn.functional as F
from runutil import setup, steps, wrap
from segmetrics import MeanIoU
from torch import nn

CLASSES = 6

setup()
tiles = F.interpolate(torch.randn(256, CLASSES, 8, 8), size=48, mode="bilinear")
masks = tiles.argmax(1)
model = wrap(
    nn.Sequential(
        nn.Conv2d(CLASSES, 20, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(20, 20, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(20, CLASSES, 1),
    )
)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
iou = MeanIoU(CLASSES)

for step in steps():
    batch = torch.randint(len(tiles), (8,))
    logits = model(tiles[batch] + 0.3 * torch.randn(8, CLASSES, 48, 48))
    loss = F.cross_entropy(logits, masks[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    iou.update(logits.detach().max(1).indices, masks[batch])
    if step % 200 == 0:
        print(f"step {step} loss {loss.item():.3f} miou {iou.compute():.3f}")
