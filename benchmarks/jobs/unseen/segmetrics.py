"""Running scores for semantic segmentation."""

import numpy as np
from runutil import CURED


class MeanIoU:
    def __init__(self, classes):
        self.classes = classes
        self.confusion = np.zeros((classes, classes), dtype=np.int64)

    def update(self, predicted, target):
        pairs = np.stack([target.numpy().ravel(), predicted.numpy().ravel()], axis=1)
        if CURED:
            counts = np.bincount(
                pairs[:, 0] * self.classes + pairs[:, 1], minlength=self.classes**2
            )
            self.confusion += counts.reshape(self.classes, self.classes)
        else:
            cells, counts = np.unique(pairs, axis=0, return_counts=True)  # planted
            self.confusion[cells[:, 0], cells[:, 1]] += counts

    def compute(self):
        hit = np.diag(self.confusion)
        union = self.confusion.sum(0) + self.confusion.sum(1) - hit
        return float(np.mean(hit / np.maximum(union, 1)))
