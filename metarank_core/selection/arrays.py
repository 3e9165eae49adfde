"""Array types and small operations that several parts of the selector need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from metarank_core.metrics.arrays import TIE_TOLERANCE as TIE_TOLERANCE
from metarank_core.metrics.arrays import Floats as Floats
from metarank_core.metrics.arrays import Indices as Indices

Flags = NDArray[np.bool_]

# Keeps the logit of a skill of 0 or 1 finite.
SKILL_MARGIN = 0.02


class Prior(NamedTuple):
    mean: float
    deviation: float


def positions(names: Sequence[str], among: Sequence[str]) -> Indices:
    """Where each name is, or -1."""
    position = {name: index for index, name in enumerate(among)}
    return np.array([position.get(name, -1) for name in names], dtype=np.intp)


def take(values: Floats, indices: Indices, axis: int, fill: float = np.nan) -> Floats:
    """Like `np.take`, with `fill` where the index is -1."""
    shape = list(values.shape)
    shape[axis] = 1
    return np.concatenate([values, np.full(shape, fill)], axis=axis).take(indices, axis=axis)


def ratio(above: Floats, below: Floats | float, fill: float = 0.0) -> Floats:
    """`fill` where the divisor is not positive."""
    return np.divide(above, below, out=np.full(np.broadcast(above, below).shape, float(fill)), where=below > 0)


def known_mean(values: Floats, axis: int, weights: Floats | float = 1.0, fill: float = np.nan) -> Floats:
    """The weighted mean of the values that are not NaN, or `fill` where there are none."""
    known = ~np.isnan(values)
    return ratio((np.where(known, values, 0) * weights).sum(axis), (known * weights).sum(axis), fill)


def any_known(values: Floats, axis: int | tuple[int, ...]) -> Flags:
    return np.asarray(~np.isnan(values).all(axis=axis))


def filled(values: Floats, fill: Floats | float = 0.0) -> Floats:
    return np.where(np.isnan(values), fill, values)


def tie_ranks(values: Floats) -> Floats:
    """Ranks along the last axis from 0 upwards, without gaps. Ties share a rank and NaN stays NaN."""
    order = np.argsort(values, axis=-1)
    ordered = np.take_along_axis(values, order, axis=-1)
    lower, upper = ordered[..., :-1], ordered[..., 1:]
    steps = np.zeros(values.shape)
    steps[..., 1:] = upper - lower > TIE_TOLERANCE * np.maximum(np.abs(lower), np.abs(upper))
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, steps.cumsum(axis=-1), axis=-1)
    return np.where(np.isnan(values), np.nan, ranks)


def mean_ranks(values: Floats) -> Floats:
    """Along the last axis, from 1 for the lowest value. Ties share the mean of their ranks."""
    ranks, width = tie_ranks(values), values.shape[-1]
    known = ~np.isnan(ranks)
    # Each row's ranks get a range of their own, so that one sort serves all rows.
    rows = np.arange(np.prod(values.shape[:-1], dtype=int)).reshape(*values.shape[:-1], 1) * width
    keys = (ranks + rows)[known]
    ordered = np.sort(keys)
    before = ordered.searchsorted(np.broadcast_to(rows, values.shape)[known])
    ranks[known] = (ordered.searchsorted(keys, "left") + ordered.searchsorted(keys, "right") + 1) / 2 - before
    return ranks


def varies(values: Floats) -> Flags:
    """Whether the known values along the last axis differ by more than rounding."""
    highest = np.fmax.reduce(values, axis=-1, initial=-np.inf)
    lowest = np.fmin.reduce(values, axis=-1, initial=np.inf)
    return highest - lowest > TIE_TOLERANCE * np.maximum(np.abs(highest), np.abs(lowest))


def logit(shares: Floats, margin: float) -> Floats:
    """Log odds, with a margin added to both sides so that 0 and 1 stay finite."""
    shares = np.clip(shares, 0, 1)
    return np.log((shares + margin) / (1 - shares + margin))


def inverse_logit(log_odds: Floats, margin: float) -> Floats:
    return np.clip(0.5 + (0.5 + margin) * np.tanh(log_odds / 2), 0, 1)
