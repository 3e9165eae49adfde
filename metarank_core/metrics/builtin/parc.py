"""PARC (Bolya et al., NeurIPS 2021), as configured in the SFDA benchmark."""

import numpy as np

from metarank_core.metrics.arrays import TINY, Floats, inverse_norms
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.rows import stratified_sample
from metarank_core.metrics.statistics import Statistics

COMPONENTS = 32


@metric()
def parc(statistics: Statistics) -> float:
    """Rank correlation, in percent, between how alike two rows are and whether they share a class."""
    sample = stratified_sample(statistics.labels)
    labels = statistics.labels[sample]
    deviations = np.sqrt(np.maximum(statistics.decomposition.variances[:COMPONENTS], TINY))
    rows = statistics.components(COMPONENTS)[sample] / deviations
    rows -= rows.mean(axis=1, keepdims=True)
    rows *= inverse_norms(rows)
    # Rounding lets pairs tie that differ only by floating-point error, as those of copied rows do.
    correlations = rows @ rows.T
    correlations.round(12, out=correlations)
    pairs = np.tri(len(rows), k=-1, dtype=bool)
    all_pairs, same_class = correlations[pairs], correlations[pairs & (labels[:, None] == labels)]
    del correlations
    all_pairs.sort()
    same_class.sort()
    return 100 * _rank_correlation(all_pairs, same_class)


def _rank_correlation(values: Floats, chosen: Floats) -> float:
    """Spearman's correlation between sorted values and being among the chosen. Ties share their mean rank."""
    count = len(values)
    if values[0] == values[-1]:
        return 0.0
    centred_ranks = (values.searchsorted(chosen, "left") + values.searchsorted(chosen, "right") - count) / 2
    ties = np.unique_counts(values[1:][values[1:] == values[:-1]]).counts + 1.0
    rank_scatter = (count**3 - count - (ties**3 - ties).sum()) / 12
    choice_scatter = len(chosen) * (1 - len(chosen) / count)
    return float(centred_ranks.sum() / np.sqrt(rank_scatter * choice_scatter))
