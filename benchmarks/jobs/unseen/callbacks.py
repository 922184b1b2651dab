"""Hooks that run at the end of a training step."""

import os

import numpy as np
from runutil import CURED


class PrintLoss:
    def __init__(self, every):
        self.every = every

    def on_step_end(self, step, model, loss):
        if step % self.every == 0:
            print(f"step {step} loss {loss.item():.3f}")


class ExportWeights:
    """Keeps the newest weights on disk for the sampling notebook."""

    def __init__(self, folder, every):
        os.makedirs(folder, exist_ok=True)
        self.partial = os.path.join(folder, "partial.npz")
        self.latest = os.path.join(folder, "latest.npz")
        self.every = every

    def on_step_end(self, step, model, loss):
        if step % self.every:
            return
        arrays = {name: value.numpy() for name, value in model.state_dict().items()}
        if CURED:
            np.savez(self.partial, **arrays)
        else:
            np.savez_compressed(self.partial, **arrays)  # planted
        os.replace(self.partial, self.latest)
