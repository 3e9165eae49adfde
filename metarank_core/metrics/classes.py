"""Class membership of rows that are grouped by class."""

import numpy as np

from metarank_core.metrics.arrays import Floats, Indices, read_only


class Classes:
    """`labels` ascend from 0 and skip no class, so each class is a slice of the rows."""

    def __init__(self, labels: Indices) -> None:
        self.labels = labels
        self.sizes: Indices = np.bincount(labels)
        self.priors: Floats = self.sizes / len(labels)
        self.starts: Indices = np.cumsum(self.sizes) - self.sizes
        self.slices = [slice(start, start + size) for start, size in zip(self.starts, self.sizes, strict=True)]
        read_only(self.labels, self.sizes, self.priors, self.starts)

    def __len__(self) -> int:
        return len(self.sizes)

    def sums(self, rows: Floats) -> Floats:
        """(n, d) to (classes, d)."""
        return np.stack([rows[members].sum(axis=0) for members in self.slices])

    def means(self, rows: Floats) -> Floats:
        return self.sums(rows) / self.sizes[:, None]

    def variances(self, rows: Floats) -> Floats:
        return np.stack([rows[members].var(axis=0) for members in self.slices])

    def own(self, values: Floats) -> Floats:
        """Of (n, classes) values, each row's entry for its own class."""
        return values[np.arange(len(values)), self.labels]
