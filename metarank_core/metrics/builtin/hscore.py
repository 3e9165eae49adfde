"""H-score (Bao et al., ICIP 2019) and its shrinkage form (Ibrahim et al., ECML PKDD 2022)."""

import numpy as np

from metarank_core.metrics.arrays import TINY, Floats, squared_norms
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.statistics import Statistics


@metric()
def hscore(statistics: Statistics) -> float:
    """The share of variance that lies between classes, summed over the principal axes."""
    shares = _between_variances(statistics) / np.maximum(statistics.decomposition.variances, TINY)
    return float(shares[: statistics.component_cap].sum())


@metric()
def hscore_shrinkage(statistics: Statistics) -> float:
    """H-score with a Ledoit-Wolf covariance, which is steadier for few rows."""
    n, width = statistics.features.shape
    variances = statistics.decomposition.variances
    noise = np.mean(squared_norms(statistics.decomposition.scores) ** 2) - variances @ variances
    unevenness = n * (variances @ variances - variances.sum() ** 2 / width)
    intensity = np.clip(noise / unevenness, 0, 1) if unevenness > 0 else 0.0
    shrunk = np.maximum((1 - intensity) * variances + intensity * variances.sum() / width, TINY)
    return float((1 - intensity) * n / (n - 1) * (_between_variances(statistics) / shrunk).sum())


def _between_variances(statistics: Statistics) -> Floats:
    return statistics.classes.priors @ statistics.class_means**2
