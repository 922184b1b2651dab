import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import Dataset


class Beats(Dataset):
    def __init__(self, detrend, length=1024):
        self.records = np.random.default_rng(0).standard_normal((512, length), dtype=np.float32)
        self.detrend = detrend

    def __len__(self):
        return 200_000

    def __getitem__(self, i):
        x = np.roll(self.records[i % 512], i % 97)
        x = x + 0.1 * np.random.randn(len(x)).astype(np.float32)
        windows = sliding_window_view(np.pad(x, 35, mode="edge"), 71)
        if self.detrend:
            x = x - np.median(windows, axis=1)  # planted
        x = (x - x.mean()) / x.std()
        return x[None], i % 5
