"""A seeded Gaussian mixture with full covariances, fast when components have fewer rows than columns."""

import numpy as np

from metarank_core.metrics.arrays import Floats, Indices, log_sum_exp, softmax, squared_distances
from metarank_core.metrics.decomposition import leading_eigenpairs
from metarank_core.metrics.rows import SEED

VARIANCE_FLOOR = 1e-6
LIKELIHOOD_TOLERANCE = 1e-3
MAX_ROUNDS = 100
# Rows with less responsibility than this are left out of a component's covariance.
NEGLIGIBLE = 1e-12


def mixture_responsibilities(rows: Floats, components: int) -> Floats:
    """(n, at most `components`), by expectation maximisation from one k-means start."""
    clusters = _k_means(rows, components)
    responsibilities = (clusters[:, None] == np.unique(clusters)).astype(np.float64)
    previous = -np.inf
    for _ in range(MAX_ROUNDS):
        responsibilities = responsibilities[:, responsibilities.max(axis=0) > NEGLIGIBLE]
        log_joint = _log_joint(rows, responsibilities)
        responsibilities = softmax(log_joint)
        likelihood = log_sum_exp(log_joint).mean()
        if abs(likelihood - previous) < LIKELIHOOD_TOLERANCE:
            break
        previous = likelihood
    return responsibilities


def _log_joint(rows: Floats, responsibilities: Floats) -> Floats:
    """Refit each component, and return ln(weight * density) of each row under it, up to a constant."""
    masses = responsibilities.sum(axis=0)
    means = responsibilities.T @ rows / masses[:, None]
    distances = squared_distances(means, rows)
    log_joint = np.empty_like(distances)
    for component, (shares, mean) in enumerate(zip(responsibilities.T / masses[:, None], means, strict=True)):
        members = shares * masses[component] > NEGLIGIBLE
        variances, axes = _principal_axes((rows[members] - mean) * np.sqrt(shares[members])[:, None])
        along = np.square(rows @ axes - mean @ axes)
        mahalanobis = along @ (1 / (variances + VARIANCE_FLOOR))
        if len(variances) < rows.shape[1]:
            # Off the span of its members, a component has only the floor for a variance.
            mahalanobis += np.maximum(distances[component] - along.sum(axis=1), 0) / VARIANCE_FLOOR
        log_determinant = np.log1p(variances / VARIANCE_FLOOR).sum()
        log_joint[component] = np.log(masses[component]) - 0.5 * (mahalanobis + log_determinant)
    return log_joint.T


def _principal_axes(deviations: Floats) -> tuple[Floats, Floats]:
    count, width = deviations.shape
    if count >= width:
        return leading_eigenpairs(deviations.T @ deviations, count)
    variances, vectors = leading_eigenpairs(deviations @ deviations.T, width)
    return variances, deviations.T @ (vectors / np.sqrt(variances))


def _k_means(rows: Floats, count: int) -> Indices:
    clusters = squared_distances(rows, rows[_spread_seeds(rows, count)]).argmin(axis=1)
    for _ in range(MAX_ROUNDS):
        membership = (np.unique(clusters)[:, None] == clusters).astype(np.float64)
        centres = membership @ rows / membership.sum(axis=1, keepdims=True)
        previous, clusters = clusters, squared_distances(rows, centres).argmin(axis=1)
        if np.array_equal(previous, clusters):
            break
    return clusters


def _spread_seeds(rows: Floats, count: int) -> list[int]:
    """Greedy k-means++: of a few rows drawn by squared distance, take the one that helps most."""
    random = np.random.default_rng(SEED)
    distances = squared_distances(rows, rows)
    seeds = [int(random.integers(len(rows)))]
    nearest = distances[seeds[0]]
    for _ in range(count - 1):
        cumulative = np.cumsum(nearest)
        candidates = np.searchsorted(cumulative, random.random(2 + int(np.log(count))) * cumulative[-1])
        outcomes = np.minimum(nearest, distances[candidates])
        best = outcomes.sum(axis=1).argmin()
        seeds.append(int(candidates[best]))
        nearest = outcomes[best]
    return seeds
