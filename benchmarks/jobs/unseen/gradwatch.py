"""Per-layer gradient statistics."""

import torch


class GradWatch:
    def __init__(self, model, percentiles):
        self.stats, self.percentiles = {}, percentiles
        for name, p in model.named_parameters():
            if p.dim() > 1:
                p.register_hook(self.hook(name))

    def hook(self, name):
        def record(grad):
            size = grad.abs().flatten()
            row = {"mean": size.mean().item(), "max": size.max().item()}
            if self.percentiles:
                row["p99"] = torch.quantile(size, 0.99).item()  # planted
            self.stats[name] = row

        return record
