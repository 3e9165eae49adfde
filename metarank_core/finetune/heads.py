"""A last layer that is fitted to features, to start a fine-tuning from and to end it with."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from metarank_core.metrics.arrays import TINY, Indices
from metarank_core.metrics.objectives import SHARE_POWER
from metarank_core.recipe import Objective


class Fit(NamedTuple):
    # In units of the features' mean variance.
    ridge: float
    # About what a typical row gives its own class.
    confidence: float


# A first head that fits its rows too closely leaves the network nothing to learn.
FIRST_FIT, FINAL_FIT = Fit(3.0, 0.73), Fit(0.5, 0.9)


class LinearHead(NamedTuple):
    weight: NDArray[Any]  # (classes, width)
    bias: NDArray[Any]


def fit_head(
    features: NDArray[Any], labels: Indices, classes: int, objective: Objective, fit: Fit = FINAL_FIT
) -> LinearHead:
    """By ridge regression."""
    weights = np.bincount(labels)[labels] ** (SHARE_POWER[objective] - 1)
    weights /= weights.sum()
    indicators, mean = np.eye(classes)[labels], weights @ features
    centred, shares = features - mean, weights @ indicators
    covariance = (centred.T * weights) @ centred
    covariance[np.diag_indices_from(covariance)] += fit.ridge * covariance.diagonal().mean() + TINY
    slopes = np.linalg.solve(covariance, (centred.T * weights) @ indicators)
    scores = centred @ slopes + shares
    margin = weights @ (scores[np.arange(len(labels)), labels] - scores.mean(axis=1)) * classes / (classes - 1)
    scale = math.log(classes * fit.confidence / (1 - fit.confidence)) / max(margin, 0.01)
    return LinearHead(scale * slopes.T, scale * (shares - mean @ slopes))


def set_head(layer: nn.Module, head: LinearHead) -> None:
    """A network with a last layer for each of several branches keeps them zeroed."""
    if isinstance(layer, nn.Linear | nn.Conv2d):
        with torch.no_grad():
            layer.weight.copy_(torch.from_numpy(head.weight).float().reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(torch.from_numpy(head.bias).float())
