"""Classifiers on centred, unit-length features, judged on rows that they were not trained on.

Leaving a row out makes its own class the smaller one, which with few rows per class pushes plain
leave-one-out accuracy well below chance. Both classifiers correct for that in closed form.
"""

from dataclasses import dataclass

import numpy as np

from metarank_core.metrics.arrays import TIE_TOLERANCE, Floats, Indices, inverse_norms, softmax
from metarank_core.metrics.classes import Classes
from metarank_core.metrics.classifier import (
    SHARPNESS_PRIOR,
    fit_classifier,
    left_out_scores,
    ridge_inverse,
    views_of,
)
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.rows import SEED, distinct_rows, stratified_sample
from metarank_core.metrics.statistics import Statistics

MAX_SHARPNESS = 1024.0


@dataclass(frozen=True)
class Verdict:
    probability: float
    accuracy: float
    neighbour_accuracy: float


@metric()
def depth_probe(statistics: Statistics) -> float:
    """How sure a classifier over several depths is of a left-out row's class, from 0 for guessing to 1."""
    rows = _training_rows(statistics)
    known, labels = np.unique(statistics.labels[rows], return_inverse=True)
    if len(known) < 2:
        return 0.0
    # A slice spares a copy of the features.
    kept = np.s_[:] if len(rows) == len(statistics.labels) else rows
    views = views_of(statistics.features[kept], [depth[kept] for depth in statistics.depths])
    shares = np.bincount(labels) / len(rows)
    logits = fit_classifier(views, labels, statistics.groups[rows])[1] + np.log(shares)
    chance = shares @ shares
    return max(0.0, float((softmax(logits)[np.arange(len(rows)), labels].mean() - chance) / (1 - chance)))


@metric()
def probe(statistics: Statistics) -> float | None:
    """Calibrated probability that a kernel ridge classifier gives the true class of a held-out row."""
    verdict = statistics.shared(_judge)
    return None if verdict is None else verdict.probability


@metric()
def probe_accuracy(statistics: Statistics) -> float | None:
    """Accuracy of a kernel ridge classifier on held-out rows."""
    verdict = statistics.shared(_judge)
    return None if verdict is None else verdict.accuracy


@metric()
def knn(statistics: Statistics) -> float | None:
    """Accuracy of the nearest neighbour on held-out rows."""
    verdict = statistics.shared(_judge)
    return None if verdict is None else verdict.neighbour_accuracy


def _judge(statistics: Statistics) -> Verdict | None:
    rows = _training_rows(statistics)
    known, labels = np.unique(statistics.labels[rows], return_inverse=True)
    if len(known) < 2:
        return None
    classes = Classes(labels)
    training = statistics.features[rows]
    training -= training.mean(axis=0)
    training *= inverse_norms(training)
    cosines = training @ training.T
    del training
    neighbour_hits = _left_out_neighbour_hits(cosines, classes)
    scores = classes.priors + left_out_scores(ridge_inverse(cosines), classes.labels)
    return Verdict(_calibrated_probability(scores, labels), _accuracy(scores, labels), neighbour_hits.mean())


def _training_rows(statistics: Statistics) -> Indices:
    """A sample of the distinct rows. A class of copies of one row is a class with a single row."""
    labels = statistics.labels
    rows = distinct_rows(statistics.hashes, labels)
    rows = rows[np.bincount(labels[rows])[labels[rows]] > 1]
    return rows[stratified_sample(labels[rows])]


def _left_out_neighbour_hits(cosines: Floats, classes: Classes) -> Floats:
    """Each row's chance of being classed rightly when every other class also loses a random row."""
    cosines = _without_ties(cosines)
    np.fill_diagonal(cosines, -np.inf)
    nearest_own = classes.own(np.maximum.reduceat(cosines, classes.starts, axis=1))
    is_nearer = cosines > nearest_own[:, None]
    nearer = np.stack([is_nearer[:, members].sum(axis=1) for members in classes.slices], axis=1)
    return np.select([nearer == 0, nearer == 1], [1.0, 1 / classes.sizes], 0.0).prod(axis=1)


def _without_ties(cosines: Floats) -> Floats:
    """Equally near neighbours, which are common in discrete features, are told apart by lot."""
    return cosines + TIE_TOLERANCE * np.random.default_rng(SEED).random(cosines.shape[1])


def _accuracy(scores: Floats, labels: Indices) -> float:
    winners = scores >= scores.max(axis=1, keepdims=True) - TIE_TOLERANCE
    return float(np.mean(winners[np.arange(len(labels)), labels] / winners.sum(axis=1)))


def _calibrated_probability(scores: Floats, labels: Indices) -> float:
    """The mean probability of the true class under a softmax at its most probable temperature."""
    own = np.arange(len(labels)), labels
    low, high = 0.0, MAX_SHARPNESS
    # The log posterior is concave in the sharpness, so bisecting its slope finds the maximum.
    while high - low > 1e-7:
        sharpness = (low + high) / 2
        slope = scores[own].sum() - np.vdot(softmax(sharpness * scores), scores) - sharpness / SHARPNESS_PRIOR**2
        low, high = (sharpness, high) if slope > 0 else (low, sharpness)
    return float(softmax(low * scores)[own].mean())
