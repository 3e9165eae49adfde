"""What selectors learn from, and what they are asked about."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pandas as pd

from metarank_core.recipe import DEFAULT_RECIPE


@dataclass(frozen=True)
class History:
    """Past fine-tuning, as tables. Any of them may be ragged or empty."""

    # Index: dataset. Columns: name, family, origin ("starter", "own" or "imported").
    # Versions and copies of a dataset share a family.
    datasets: pd.DataFrame
    # Index: dataset. One column per numeric meta-feature, NaN where unknown.
    meta_features: pd.DataFrame
    # Columns: dataset, model, recipe, accuracy (percent), weight, seconds (NaN where unknown).
    # Complete runs of one objective. The weight is 1 for a full recipe and less for a trial of a few steps.
    accuracies: pd.DataFrame
    # Columns: dataset, model, sample (see `metarank_core.samples`), metric, score.
    # Metrics that depend on the whole zoo are held as their parts. The quick probe has a name of its own.
    scores: pd.DataFrame
    # Index: model. Columns: architecture, family, pretraining, parameters. Imported models have no row.
    models: pd.DataFrame
    # Columns: dataset, model, figure, value. What frozen models measured by that objective: the fields of `Frozen`.
    frozen: pd.DataFrame = field(default_factory=pd.DataFrame)


@dataclass(frozen=True)
class Target:
    """A dataset before any fine-tuning."""

    meta_features: Mapping[str, float]
    # Columns: model, sample, metric, score.
    scores: pd.DataFrame
    # The candidates, with the columns of `History.models`.
    models: pd.DataFrame
    # The label of the recipe that the forecast is for.
    recipe: str = DEFAULT_RECIPE
