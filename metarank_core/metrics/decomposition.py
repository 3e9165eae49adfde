"""The one eigendecomposition that all metrics share."""

from dataclasses import dataclass

import numpy as np

from metarank_core.metrics.arrays import Floats, blocks, read_only

EPSILON = float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class Decomposition:
    """Principal components of n rows of D features, largest first. The r that are not rounding error."""

    mean: Floats  # (D,)
    axes: Floats  # (D, r); the entry of largest magnitude in each column is positive
    scores: Floats  # (n, r); the centred rows along the axes, with all their distances kept
    variances: Floats  # (r,); of the columns of `scores`, dividing by n


def decompose(features: Floats) -> Decomposition:
    rows, width = features.shape
    if (features.min(axis=0) == features.max(axis=0)).all():
        # One axis without variance spares every metric a case for empty arrays.
        mean, axes, scores, squares = features[0], np.eye(width, 1), np.zeros((rows, 1)), np.zeros(1)
    else:
        mean = features.mean(axis=0)
        axes, scores, squares = (_from_rows if rows < width else _from_columns)(features, mean)
    signs = np.where(axes.max(axis=0) >= -axes.min(axis=0), 1.0, -1.0)
    axes *= signs
    scores *= signs
    variances = squares / rows
    read_only(mean, axes, scores, variances)
    return Decomposition(mean, axes, scores, variances)


def leading_eigenpairs(gram: Floats, longer_side: int) -> tuple[Floats, Floats]:
    """The eigenvalues above rounding error, largest first, and their vectors as columns."""
    values, vectors = np.linalg.eigh(gram)
    kept = np.flatnonzero(values > longer_side * EPSILON * max(values[-1], 0))[::-1]
    return values[kept], vectors[:, kept]


def _from_rows(features: Floats, mean: Floats) -> tuple[Floats, Floats, Floats]:
    rows, width = features.shape
    gram = np.zeros((rows, rows))
    for block in blocks(width, 512):
        centred = features[:, block] - mean[block]
        gram += centred @ centred.T
    squares, vectors = leading_eigenpairs(gram, width)
    del gram
    axes = np.empty((width, len(squares)))
    for block in blocks(width, 512):
        np.matmul((features[:, block] - mean[block]).T, vectors, out=axes[block])
    axes /= np.sqrt(squares)
    return axes, np.multiply(vectors, np.sqrt(squares), order="C"), squares


def _from_columns(features: Floats, mean: Floats) -> tuple[Floats, Floats, Floats]:
    rows, width = features.shape
    gram = np.zeros((width, width))
    for block in blocks(rows, 4096):
        centred = features[block] - mean
        gram += centred.T @ centred
    squares, axes = leading_eigenpairs(gram, rows)
    scores = np.empty((rows, len(squares)))
    for block in blocks(rows, 4096):
        np.matmul(features[block] - mean, axes, out=scores[block])
    return axes, scores, squares
