"""An order of rows that follows from their content, and samples drawn in that order."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metarank_core.metrics.arrays import Floats, Hashes, Indices, blocks

# Above every size in `metarank_core.samples`, so stored scores never come from a sample of a sample.
SAMPLE_LIMIT = 2048
SEED = 0


def row_hashes(features: NDArray[Any]) -> Hashes:
    """Equal for equal rows, whatever the array's type, and otherwise as good as seeded random numbers."""
    salt = SEED.to_bytes(8, "little")
    # Adding 0 turns -0.0 into 0.0.
    digests = (hashlib.sha256(salt + (row.astype("<f8") + 0.0).tobytes()).digest()[:8] for row in features)
    return np.frombuffer(b"".join(digests), dtype="<u8")


def content_order(hashes: Hashes, labels: Indices) -> Indices:
    """The rows whose label is not negative, class by class, whatever their order and the labels' names."""
    rows = np.flatnonzero(labels >= 0)
    class_hashes = np.zeros(labels.max() + 1, dtype=np.uint64)
    np.add.at(class_hashes, labels[rows], hashes[rows])
    return rows[np.lexsort((hashes[rows], labels[rows], class_hashes[labels[rows]]))]


def take_rows(matrix: NDArray[Any], rows: Indices) -> Floats:
    """The rows in float64, without a whole copy in the matrix's own type on the way."""
    taken = np.empty((len(rows), matrix.shape[1]))
    for block in blocks(len(rows), 64):
        taken[block] = matrix[rows[block]]
    return taken


def distinct_rows(hashes: Hashes, labels: Indices) -> Indices:
    """Of rows in content order, the first of each run of copies within a class."""
    repeats = (hashes[1:] == hashes[:-1]) & (labels[1:] == labels[:-1])
    return np.flatnonzero(np.concatenate([[True], ~repeats]))


def stratified_sample(labels: Indices) -> Indices:
    """At most SAMPLE_LIMIT rows in content order: two of each class, and the rest by class size."""
    if len(labels) <= SAMPLE_LIMIT:
        return np.arange(len(labels))
    _, starts, sizes = np.unique(labels, return_index=True, return_counts=True)
    starts, sizes = starts[: SAMPLE_LIMIT // 2], sizes[: SAMPLE_LIMIT // 2]
    assured = np.minimum(sizes, 2)
    spare = sizes - assured
    room = min(SAMPLE_LIMIT - int(assured.sum()), int(spare.sum()))
    quotas = assured + spare * room // max(int(spare.sum()), 1)
    return np.concatenate([start + np.arange(quota) for start, quota in zip(starts, quotas, strict=True)])
