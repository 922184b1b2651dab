"""Gridded weather fields on disk, served as pairs of consecutive hours."""

import os

import numpy as np
from runutil import CURED
from torch.utils.data import Dataset


def write_fields(path, hours=320):
    os.makedirs(os.path.dirname(path), exist_ok=True)
    rng = np.random.default_rng(0)
    np.savez(path, fields=rng.standard_normal((hours, 4, 32, 32), dtype=np.float32))


class HourlyPairs(Dataset):
    def __init__(self, path):
        self.archive = np.load(path)
        if CURED:
            self.archive = dict(self.archive)
        fields = self.archive["fields"]
        self.hours = len(fields)
        self.mean = fields.mean((0, 2, 3))[:, None, None]
        self.std = fields.std((0, 2, 3))[:, None, None]

    def __len__(self):
        return self.hours - 1

    def __getitem__(self, hour):
        pair = self.archive["fields"][hour : hour + 2]  # planted
        now, later = (pair - self.mean) / self.std
        return now, later
