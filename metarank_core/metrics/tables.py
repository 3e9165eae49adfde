"""Scores of a whole zoo, with a row per model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from metarank_core.errors import InputError, listed
from metarank_core.metrics.arrays import TIE_TOLERANCE, Floats
from metarank_core.metrics.inputs import Labels, checked_labels, split_classes
from metarank_core.metrics.registry import builtin_metrics, select_metrics
from metarank_core.metrics.scoring import score_parts

if TYPE_CHECKING:
    import pandas as pd


def score_features(
    features: Mapping[str, ArrayLike],
    labels: Labels,
    logits: Mapping[str, ArrayLike | None] | None = None,
    metrics: Sequence[str] | None = None,
) -> pd.DataFrame:
    """A row per model and a column per metric, NaN where a model cannot have the metric.

    Each model has (n, D) features of its own width for the same n labelled examples, of any modality.
    A class with a single row is left out for every model, with a warning.
    """
    import pandas as pd

    logits = {} if logits is None else logits
    if not isinstance(features, Mapping) or not features:
        raise InputError("Give the features as a dictionary from model name to array, with one model or more.")
    if not isinstance(logits, Mapping):
        raise InputError("Give the logits as a dictionary from model name to array.")
    if strangers := [model for model in logits if model not in features]:
        raise InputError(f"There are logits but no features for {listed(list(map(repr, strangers)), 10)}.")
    names = [metric.name for metric in select_metrics(metrics)]
    labels = checked_labels(labels)
    if lone_classes := split_classes(labels)[1]:
        warnings.warn(
            f"Classes with a single row are left out: {listed(list(map(repr, lone_classes)), 10)}.", stacklevel=2
        )

    rows = []
    for model, values in features.items():
        try:
            rows.append(score_parts(values, labels, logits.get(model), names))
        except InputError as error:
            raise InputError(f"{model}: {error}") from error
    parts = pd.DataFrame(rows, index=pd.Index(list(features), name="model", tupleize_cols=False), dtype=float)
    return combine(parts).reindex(columns=names)


def combine(parts: pd.DataFrame) -> pd.DataFrame:
    """Replace the part columns of one dataset's models by metric columns.

    A model that lacks a part lacks the metric. Other columns, an incomplete set of parts among them, pass
    through. A column that already has the metric's name is kept only if no model has all the parts.
    """
    import pandas as pd

    # Plain arrays, since pandas would spend far longer on its bookkeeping than on these few numbers.
    table = parts.to_numpy()
    columns = dict(zip(parts.columns.tolist(), table.T, strict=True))
    composites = [
        metric for metric in builtin_metrics().values() if metric.weights and columns.keys() >= set(metric.parts)
    ]
    if not composites:
        return parts.copy()
    for metric in composites:
        values = np.array([columns.pop(part) for part in metric.parts])
        if values.dtype == object:
            values[pd.isna(values)] = np.nan
        score = _weighted_min_max(values.astype(np.float64), metric.weights)
        if metric.name not in columns or not np.isnan(score).all():
            columns[metric.name] = score
    names = pd.Index(list(columns), name=parts.columns.name)
    combined = pd.DataFrame(np.array(list(columns.values())).T, index=parts.index, columns=names, copy=False)
    return combined.infer_objects() if table.dtype == object else combined


def _weighted_min_max(values: Floats, weights: tuple[float, ...]) -> Floats:
    """(parts, models) to (models,). A part on which all models tie adds 0."""
    score = np.full(values.shape[1], np.nan)
    complete = np.isfinite(values).all(axis=0)
    if complete.any():
        known = values[:, complete]
        lowest, highest = known.min(axis=1), known.max(axis=1)
        spread = highest - lowest
        spread[spread <= TIE_TOLERANCE * np.maximum(-lowest, highest)] = np.inf
        score[complete] = np.dot(weights, (known - lowest[:, None]) / spread[:, None])
    return score
