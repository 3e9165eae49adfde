"""How much to trust each of several models, by their predictions on held-out images."""

from collections.abc import Sequence

import numpy as np

from metarank_core.metrics.arrays import Floats, Indices, log_sum_exp, softmax
from metarank_core.metrics.objectives import SHARE_POWER
from metarank_core.recipe import Objective

# Of a normal prior around each expected weight.
DEVIATION = 0.3
# Keeps the order of a model's logits, however little it has learnt.
MIN_WEIGHT = 0.01


def stacking_weights(
    logits: Sequence[Floats], labels: Indices, objective: Objective, expected: Sequence[float]
) -> Floats:
    """The weights under which the sum of the logits makes the labels likeliest. That also calibrates it."""
    from scipy.optimize import minimize

    if not len(labels):
        return np.array(expected, dtype=float)
    stacked = np.stack(logits).astype(float)
    rows = np.arange(len(labels))
    importance = np.bincount(labels)[labels] ** (SHARE_POWER[objective] - 1)
    importance /= importance.mean()

    def loss_and_gradient(weights: Floats) -> tuple[float, Floats]:
        summed = np.tensordot(weights, stacked, 1)
        surprise = (weights - expected) / DEVIATION
        loss = importance @ (log_sum_exp(summed) - summed[rows, labels]) + surprise @ surprise / 2
        slopes = (stacked * softmax(summed)).sum(axis=2) - stacked[:, rows, labels]
        return loss, slopes @ importance + surprise / DEVIATION

    return minimize(loss_and_gradient, expected, jac=True, bounds=[(MIN_WEIGHT, None)] * len(logits)).x
