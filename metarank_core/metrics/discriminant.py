"""Gaussian classifiers with one covariance for all classes."""

import numpy as np

from metarank_core.metrics.arrays import TINY, Floats, blocks, softmax, squared_norms
from metarank_core.metrics.classes import Classes


def within_covariance(rows: Floats, classes: Classes) -> Floats:
    """The pooled covariance about the class means, invertible even if each class is a single point."""
    means = classes.means(rows)
    width = rows.shape[1]
    scatter = np.zeros((width, width))
    for block in blocks(len(rows), 4096):
        residuals = rows[block] - means[classes.labels[block]]
        scatter += residuals.T @ residuals
    scatter.flat[:: width + 1] += max(1e-14 * squared_norms(rows).sum() / width, TINY)
    return scatter / len(rows)


def shrink(covariance: Floats, intensity: float, width: int) -> Floats:
    """Move a covariance towards a sphere of the same total variance in `width` dimensions."""
    shrunk = (1 - intensity) * covariance
    shrunk.flat[:: len(shrunk) + 1] += intensity * np.trace(covariance) / width
    return shrunk


def posteriors(rows: Floats, classes: Classes, covariance: Floats | None = None) -> Floats:
    """(n, classes): the probability of each class for each row. The default covariance is the identity."""
    means = classes.means(rows)
    directions = means.T if covariance is None else np.linalg.solve(covariance, means.T)
    offsets = np.log(classes.priors) - 0.5 * np.einsum("cd,dc->c", means, directions)
    probabilities = np.empty((len(rows), len(classes)))
    for block in blocks(len(rows), 4096):
        probabilities[block] = softmax(rows[block] @ directions + offsets)
    return probabilities
