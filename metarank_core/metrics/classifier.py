"""The classifier of frozen features: kernel ridge regression over the depths of a network that help.

It scores models, measures the frozen accuracy, and is the frozen model that `train` saves.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from metarank_core.metrics.arrays import TINY, Floats, Indices, blocks, inverse_norms, log_sum_exp, softmax

RIDGE = 0.1
MAX_ADDED_VIEWS = 4
# A view must raise the left-out log-likelihood by this much, or the best of ten would flatter noise.
MIN_GAIN = 2.0
# Choosing views takes some forty inverses, so it is done on this many rows.
MAX_CHOOSING_ROWS = 512
# They come from this many classes at most, so that a left-out row has others of its class.
MAX_CHOOSING_CLASSES = 128
# The exact fit is cubic in its rows. Beyond this many, all rows are fitted through the kernel to the first ones.
MAX_ANCHORS = 6000
# Keeps the anchors' kernel invertible where some are copies of each other.
JITTER = 1e-4
# The deviation of a normal prior on the inverse temperature. Without it, every model that makes no mistake
# would score exactly 1, however slim its margins.
SHARPNESS_PRIOR = 20.0

Array = NDArray[Any]


@dataclass(frozen=True)
class Classifier:
    """logits = exp(embedded rows @ anchors.T - 1) @ weights + bias, with all classes equally likely beforehand."""

    # Positions among `views_of`, and the mean and deviation of each column of those views.
    views: tuple[int, ...]
    means: tuple[Array, ...]
    deviations: tuple[Array, ...]
    anchors: Array
    weights: Floats
    bias: Floats

    def logits(self, views: Sequence[Array]) -> Floats:
        rows = _embedded([views[view] for view in self.views], self.means, self.deviations)
        return (
            np.concatenate([kernel(rows[part] @ self.anchors.T) @ self.weights for part in blocks(len(rows), 1024)])
            + self.bias
        )


@dataclass(frozen=True)
class LowRankInverse:
    """What `ridge_inverse` gives, for the Nystrom approximation of the kernel: (I - factor @ factor.T) / RIDGE."""

    # (rows, anchors): the kernel to the anchors, divided by `root`, the Cholesky factor of its normal equations.
    factor: Array
    root: Floats

    @classmethod
    def of(cls, rows: Array, anchors: Array) -> Self:
        from scipy.linalg import cholesky, solve_triangular

        gram = kernel(anchors @ anchors.T)
        gram[np.diag_indices_from(gram)] += JITTER
        gram *= RIDGE
        factor = np.empty((len(rows), len(anchors)), dtype=np.float32)
        for part in blocks(len(rows), 1024):
            factor[part] = kernel(rows[part] @ anchors.T)
            values = factor[part].astype(np.float64)
            gram += values.T @ values
        root = cholesky(gram.T, overwrite_a=True)
        for part in blocks(len(rows), 1024):
            factor[part] = solve_triangular(root, factor[part].T.astype(np.float64), trans="T", check_finite=False).T
        return cls(factor, root)

    def __matmul__(self, targets: Floats) -> Floats:
        return (targets - self.factor @ self._projected(targets)) / RIDGE

    def __getitem__(self, square: tuple[Indices, Indices]) -> Floats:
        factor = self.factor[square[1]].astype(np.float64)
        return (np.eye(len(factor)) - factor @ factor.T) / RIDGE

    def diagonal(self) -> Floats:
        return (1 - np.einsum("ij,ij->i", self.factor, self.factor, dtype=np.float64)) / RIDGE

    def weights(self, targets: Floats) -> Floats:
        """Of the anchors."""
        from scipy.linalg import solve_triangular

        return solve_triangular(self.root, self._projected(targets))

    def _projected(self, targets: Floats) -> Array:
        return self.factor.T @ targets.astype(np.float32)


def views_of(features: Array, depths: Sequence[Array] = ()) -> list[Array]:
    """The usual features, then each depth as a whole and quarter by quarter. Works on tensors too."""
    return [features, *(view for depth in depths for view in (depth.mean(1), depth.reshape(depth.shape[0], -1)))]


def fit_classifier(
    views: Sequence[Array], labels: Indices, groups: Array | None = None, chosen: Sequence[int] | None = None
) -> tuple[Classifier, Floats]:
    """Also gives each row's logits by a fit without its group. Labels count from 0 and skip no class."""
    if chosen is None:
        chosen = _choose_views(views, labels, groups)
    means, deviations = zip(*(_moments(views[view]) for view in chosen), strict=True)
    rows = _embedded([views[view] for view in chosen], means, deviations)
    anchors = rows[:MAX_ANCHORS].copy()
    inverse = ridge_inverse(rows @ rows.T) if len(rows) == len(anchors) else LowRankInverse.of(rows, anchors)
    shares = np.bincount(labels) / len(labels)
    scores = left_out_scores(inverse, labels, groups)
    sharpness, bias, _ = _calibrate(scores, labels)
    targets = np.eye(len(shares))[labels] - shares
    weights = sharpness * (inverse.weights(targets) if isinstance(inverse, LowRankInverse) else inverse @ targets)
    return Classifier(tuple(chosen), means, deviations, anchors, weights, bias), sharpness * scores + bias


def is_clearly_better(
    views: Sequence[Array], rival: Sequence[Array], labels: Sequence[str], groups: Sequence[str]
) -> bool:
    """Whether left-out rows are likelier under these views than under the rival's, by two standard errors."""
    numbers = np.unique(labels, return_inverse=True)[1]
    logits = (fit_classifier(each, numbers, np.asarray(groups))[1] for each in (views, rival))
    ours, theirs = (softmax(each)[np.arange(len(numbers)), numbers] for each in logits)
    return bool((ours - theirs).mean() > 2 * (ours - theirs).std() / np.sqrt(len(set(groups))))


def kernel(cosines: Array) -> Floats:
    values = np.subtract(cosines, 1, dtype=np.float64)
    return np.exp(values, out=values)


def ridge_inverse(cosines: Array) -> Floats:
    matrix = kernel(cosines)
    np.fill_diagonal(matrix, 1 + RIDGE)
    return np.linalg.inv(matrix).astype(np.float64, copy=False)


def left_out_scores(inverse: Floats | LowRankInverse, labels: Indices, groups: Array | None = None) -> Floats:
    """(rows, classes): each row's centred class indicators, as a regression on the other groups predicts them.

    Leaving rows out makes their class the smaller one, which pushes plain leave-one-out accuracy well below chance.
    So each regression is on indicators standardised over its own rows, mapped back with the deviation over all rows.
    """
    indicators = np.eye(labels.max() + 1)[labels]
    fitted = inverse @ indicators
    votes, removed = indicators - fitted / inverse.diagonal()[:, None], indicators.copy()
    if groups is not None:
        codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
        for rows in (np.flatnonzero(codes == group) for group in np.flatnonzero(sizes > 1)):
            votes[rows] = indicators[rows] - np.linalg.solve(inverse[rows[:, None], rows], fitted[rows])
            removed[rows] = indicators[rows].sum(axis=0)
    shares, kept = indicators.mean(axis=0), indicators.sum(axis=0) - removed
    kept /= np.maximum(kept.sum(axis=1, keepdims=True), 1)
    variance = kept * (1 - kept)
    scale = np.sqrt(shares * (1 - shares) / np.where(variance > 0, variance, np.inf))
    return (votes - kept * votes.sum(axis=1, keepdims=True)) * scale


def _choose_views(views: Sequence[Array], labels: Indices, groups: Array | None) -> list[int]:
    """From the usual features on, add to a mean of cosines while the left-out likelihood rises."""
    if len(views) == 1:
        return [0]
    first = _choosing_rows(labels)
    labels, groups = np.unique(labels[first], return_inverse=True)[1], None if groups is None else groups[first]
    embedded = (_embedded([view[first]], *zip(_moments(view[first]), strict=True)) for view in views)
    cosines = [rows @ rows.T for rows in embedded]

    def likelihood(chosen: list[int]) -> float:
        inverse = ridge_inverse(np.mean([cosines[view] for view in chosen], axis=0))
        return _calibrate(left_out_scores(inverse, labels, groups), labels)[2]

    # The rows of a group are little more evidence than one of them.
    needed = MIN_GAIN * (1 if groups is None else len(labels) / len(np.unique(groups)))
    chosen, best = [0], likelihood([0])
    while len(chosen) < min(1 + MAX_ADDED_VIEWS, len(views)):
        value, view = max((likelihood([*chosen, view]), view) for view in range(len(views)) if view not in chosen)
        if value < best + needed:
            break
        chosen, best = [*chosen, view], value
    return chosen


def _choosing_rows(labels: Indices) -> Array:
    """The first rows of each class, in proportion to its size, however the rows are sorted."""
    if len(labels) <= MAX_CHOOSING_ROWS:
        return np.arange(len(labels))
    sizes = np.bincount(labels)
    places = np.full(len(labels), np.inf)
    for label in np.argsort(-sizes, kind="stable")[:MAX_CHOOSING_CLASSES]:
        places[labels == label] = np.arange(sizes[label]) / sizes[label]
    return np.sort(np.argsort(places, kind="stable")[: min(MAX_CHOOSING_ROWS, int(np.isfinite(places).sum()))])


def _calibrate(scores: Floats, labels: Indices) -> tuple[float, Floats, float]:
    """The inverse temperature, the bias and the log posterior of a softmax, by Newton's method.

    The bias is a multiple of the class shares: it moves the boundaries from the mean row towards the rare classes.
    """
    shares = np.bincount(labels) / len(labels)
    inputs = np.stack([scores, np.broadcast_to(shares - shares.mean(), scores.shape)])
    rows = np.arange(len(labels))

    def logits(values: Floats) -> Floats:
        return np.log(shares) + np.tensordot(values, inputs, 1)

    def posterior(values: Floats) -> float:
        each = logits(values)
        return float((each[rows, labels] - log_sum_exp(each)).sum() - values @ values / (2 * SHARPNESS_PRIOR**2))

    values = np.zeros(2)
    best = unskilled = posterior(values)
    for _ in range(50):
        weighted = inputs * softmax(logits(values))
        means = weighted.sum(axis=2)
        slope = (inputs[:, rows, labels] - means).sum(axis=1) - values / SHARPNESS_PRIOR**2
        curvature = np.tensordot(weighted, inputs, ((1, 2), (1, 2))) - means @ means.T + np.eye(2) / SHARPNESS_PRIOR**2
        step = np.linalg.solve(curvature, slope)
        if step @ slope < 1e-6:
            break
        while (value := posterior(values + step)) < best - 1e-9:
            step /= 2
        values, best = values + step, value
    if values[0] <= 0:
        return 0.0, np.zeros(len(shares)), unskilled
    return float(values[0]), values[1] * (shares - shares.mean()), best


def _moments(view: Array) -> tuple[Array, Array]:
    """A column that hardly varies is not blown up to the size of the others."""
    deviation = view.std(axis=0, dtype=np.float64)
    return view.mean(axis=0, dtype=np.float64), np.maximum(deviation, max(0.01 * deviation.mean(), TINY))


def _embedded(views: Sequence[Array], means: Sequence[Array], deviations: Sequence[Array]) -> Array:
    """Rows whose products are the mean of the views' cosines."""
    embedded = np.empty((len(views[0]), sum(view.shape[1] for view in views)), dtype=np.float32)
    for part in blocks(len(embedded), 64):
        rows = [(view[part] - mean) / deviation for view, mean, deviation in zip(views, means, deviations, strict=True)]
        embedded[part] = np.hstack([each * inverse_norms(each) for each in rows]) / np.sqrt(len(views))
    return embedded
