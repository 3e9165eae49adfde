"""A last layer that is fitted to features, to start a fine-tuning from and to end it with."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from metarank_core.metrics.arrays import TINY, Floats, Indices
from metarank_core.metrics.objectives import prior_logits
from metarank_core.recipe import Objective

# Of the classes' covariance, in units of its mean variance, for this many rows. It falls with their square root.
SHRINKAGE = 0.7
USUAL_ROWS = 400
# The logits are scaled down until a typical row gives its own class about this probability.
CONFIDENCE = 0.9


class LinearHead(NamedTuple):
    weight: NDArray[Any]  # (classes, width)
    bias: NDArray[Any]

    def logits(self, features: NDArray[Any]) -> Floats:
        return features @ self.weight.T + self.bias


def fit_head(features: NDArray[Any], labels: Indices, classes: int, objective: Objective) -> LinearHead:
    """By linear discriminant analysis with shrinkage, which beats ridge regression on many classes."""
    sizes = np.bincount(labels, minlength=classes)
    centre = features.mean(axis=0, dtype=float)
    centred = features - centre
    means = np.zeros((classes, features.shape[1]))
    np.add.at(means, labels, centred / sizes[labels, None])
    residuals = centred - means[labels]
    covariance = residuals.T @ residuals / len(labels)
    # With one image of each class, nothing varies within them.
    variance = max(covariance.diagonal().mean(), 0.01 * centred.var(), TINY)
    covariance[np.diag_indices_from(covariance)] += SHRINKAGE * math.sqrt(USUAL_ROWS / len(labels)) * variance
    weight = np.linalg.solve(covariance, means.T).T
    head = LinearHead(weight, -(weight * (means / 2 + centre)).sum(axis=1))

    logits = head.logits(features)
    margin = (logits[np.arange(len(labels)), labels] - logits.mean(axis=1)).mean() * classes / (classes - 1)
    scale = min(1, math.log(classes * CONFIDENCE / (1 - CONFIDENCE)) / max(margin, TINY))
    return LinearHead(scale * head.weight, scale * (head.bias + prior_logits(objective, sizes + 0.5)))


def head_of(layer: nn.Module) -> LinearHead | None:
    """None for a network with a last layer for each of several branches."""
    if not isinstance(layer, nn.Linear | nn.Conv2d):
        return None
    weight = layer.weight.detach().flatten(1).numpy().copy()
    return LinearHead(weight, np.zeros(len(weight)) if layer.bias is None else layer.bias.detach().numpy().copy())


@torch.no_grad()
def set_head(layer: nn.Module, head: LinearHead) -> None:
    """The layer may have room for more classes. Those of several branches are left as they are."""
    if isinstance(layer, nn.Linear | nn.Conv2d):
        weight = layer.weight[: len(head.bias)]
        weight.copy_(torch.from_numpy(head.weight).float().reshape(weight.shape))
        if layer.bias is not None:
            layer.bias[: len(head.bias)].copy_(torch.from_numpy(head.bias).float())
