"""Classifiers on centred, unit-length features, judged on rows that they were not trained on.

Leaving a row out makes its own class the smaller one, which with few rows per class pushes plain
leave-one-out accuracy well below chance. Both classifiers correct for that in closed form.
"""

from dataclasses import dataclass

import numpy as np

from metarank_core.metrics.arrays import Floats, Indices, inverse_norms, softmax
from metarank_core.metrics.classes import Classes
from metarank_core.metrics.descriptor import metric
from metarank_core.metrics.rows import SEED, distinct_rows, stratified_sample
from metarank_core.metrics.statistics import Statistics

# The kernel is exp(-GAMMA * squared distance).
GAMMA = 0.5
RIDGE = 0.1
# The deviation of a normal prior on the inverse temperature. Without it, every model that makes no mistake
# would score exactly 1, however slim its margins.
SHARPNESS_PRIOR = 20.0
MAX_SHARPNESS = 1024.0
TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Verdict:
    probability: float
    accuracy: float
    neighbour_accuracy: float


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
    mean = training.mean(axis=0)
    _centre_and_normalise(training, mean)
    cosines = training @ training.T

    holdout = statistics.holdout
    if holdout is not None and (judged := np.isin(holdout.labels, known)).any():
        labels = known.searchsorted(holdout.labels[judged])
        holdout_cosines = _centre_and_normalise(holdout.features[judged], mean) @ training.T
        neighbour_hits = classes.labels[_without_ties(holdout_cosines).argmax(axis=1)] == labels
        scores = _holdout_scores(cosines, holdout_cosines, classes)
    else:
        del training
        neighbour_hits = _left_out_neighbour_hits(cosines, classes)
        scores = _left_out_scores(cosines, classes)
    return Verdict(_calibrated_probability(scores, labels), _accuracy(scores, labels), neighbour_hits.mean())


def _training_rows(statistics: Statistics) -> Indices:
    """A sample of the distinct rows. A class of copies of one row is a class with a single row."""
    labels = statistics.labels
    rows = distinct_rows(statistics.hashes, labels)
    rows = rows[np.bincount(labels[rows])[labels[rows]] > 1]
    return rows[stratified_sample(labels[rows])]


def _centre_and_normalise(rows: Floats, mean: Floats) -> Floats:
    rows -= mean
    rows *= inverse_norms(rows)
    return rows


def _kernel(cosines: Floats) -> Floats:
    kernel = cosines - 1
    kernel *= 2 * GAMMA
    return np.exp(kernel, out=kernel)


def _ridged_kernel(cosines: Floats) -> Floats:
    kernel = _kernel(cosines)
    np.fill_diagonal(kernel, 1 + RIDGE)
    return kernel


def _holdout_scores(cosines: Floats, holdout_cosines: Floats, classes: Classes) -> Floats:
    targets = (classes.labels[:, None] == np.arange(len(classes))) - classes.priors
    return classes.priors + _kernel(holdout_cosines) @ np.linalg.solve(_ridged_kernel(cosines), targets)


def _left_out_scores(cosines: Floats, classes: Classes) -> Floats:
    """(n, classes): each row's prediction by a ridge regression on all the other rows.

    Each regression is on class indicators standardised over its own rows, and is mapped back with the mean
    and deviation over all rows. So the class that is a row short loses neither level nor spread.
    """
    inverse = np.linalg.inv(_ridged_kernel(cosines)).astype(np.float64, copy=False)
    diagonal = inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    # Without row i, the prediction for it weights row j's target by -inverse[i, j] / inverse[i, i].
    votes = -classes.sums(inverse).T / diagonal[:, None]
    is_own = classes.labels[:, None] == np.arange(len(classes))
    priors, fold_priors = classes.priors, (classes.sizes - is_own) / (len(votes) - 1)
    centred = votes - fold_priors * votes.sum(axis=1, keepdims=True)
    return priors + centred * np.sqrt(priors * (1 - priors) / (fold_priors * (1 - fold_priors)))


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
