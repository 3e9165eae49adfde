"""ETran (Gholami et al., ICCV 2023), in its classification form."""

import numpy as np

from metarank_core.metrics.arrays import blocks, log_sum_exp
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.discriminant import posteriors
from metarank_core.metrics.statistics import Statistics

# The energy is that of the lowest row in every so many.
ROWS_PER_LOWEST = 200


@metric(parts={"etran_lda": 0.85, "etran_energy": 0.15})
def etran(statistics: Statistics) -> tuple[float, float]:
    """Confidence of a nearest-mean classifier, and the energy of the least familiar rows."""
    features, classes = statistics.features, statistics.classes
    confidence = classes.own(posteriors(statistics.decomposition.scores, classes)).mean()
    energies = np.concatenate([log_sum_exp(features[block]) for block in blocks(len(features), 64)])
    lowest = np.sort(energies)[: max(1, len(features) // ROWS_PER_LOWEST)]
    return float(confidence), float(lowest.mean())
