"""TransRate (Huang et al., ICML 2022)."""

import numpy as np

from metarank_core.metrics.arrays import Floats
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.statistics import Statistics

DISTORTION = 1e-4


@metric()
def transrate(statistics: Statistics) -> float:
    """The coding rate of all rows, less the mean rate of a class."""
    decomposition = statistics.decomposition
    class_rates = [_rate(_spectrum(decomposition.scores[members])) for members in statistics.classes.slices]
    return _rate(decomposition.variances) - float(np.mean(class_rates))


def _spectrum(rows: Floats) -> Floats:
    gram = rows @ rows.T if len(rows) < rows.shape[1] else rows.T @ rows
    return np.maximum(np.linalg.eigvalsh(gram), 0) / len(rows)


def _rate(spectrum: Floats) -> float:
    return float(0.5 * np.log1p(spectrum / DISTORTION).sum())
