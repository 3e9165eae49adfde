"""The Gaussian Bhattacharyya coefficient (Pándy et al., CVPR 2022), in its spherical form."""

import numpy as np

from metarank_core.metrics.arrays import squared_distances
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.statistics import Statistics

COMPONENTS = 64
VARIANCE_FLOOR = 1e-4


@metric()
def gbc(statistics: Statistics) -> float:
    """Minus the overlap of the classes, each taken as a spherical Gaussian."""
    means = statistics.class_means[:, :COMPONENTS]
    column_variances = statistics.classes.variances(statistics.components(COMPONENTS))
    variances = np.maximum(column_variances, VARIANCE_FLOOR).mean(axis=1)
    pooled = (variances[:, None] + variances) / 2
    distances = squared_distances(means, means) / (8 * pooled)
    distances += 0.5 * np.log(pooled / np.sqrt(np.outer(variances, variances)))
    np.fill_diagonal(distances, np.inf)
    return float(-np.exp(-distances).sum())
