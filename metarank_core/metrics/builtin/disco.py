"""DISCO (Zhang et al., AAAI 2025), in its classification form."""

import numpy as np

from metarank_core.metrics.arrays import TINY, blocks
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.discriminant import posteriors
from metarank_core.metrics.statistics import Statistics

COMPONENTS = 128
GROUP_SIZE = 16


@metric()
def disco(statistics: Statistics) -> float:
    """Confidence of a nearest-mean classifier in each band of the spectrum, weighted by the band's size."""
    rows, classes = statistics.components(COMPONENTS), statistics.classes
    deviations = np.sqrt(np.maximum(statistics.decomposition.variances[:COMPONENTS], TINY))
    groups = list(blocks(len(deviations), GROUP_SIZE))
    confidences = [classes.own(posteriors(rows[:, group], classes)).mean() for group in groups]
    return float(np.average(confidences, weights=[deviations[group].sum() for group in groups]))
