"""The history's trials, as the forecaster and the replay take them."""

from typing import Any

import pandas as pd

from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.planning.forecast import Result, Setup, Study, Traits
from metarank_core.selection.planning.scores import model_scores


def studies_of(trials: pd.DataFrame, ranker: FusedRanker) -> dict[tuple[Any, ...], Study]:
    """From the rows of `Knowledge.trials`, by family first. A family of datasets counts once."""
    if trials.empty:
        return {}
    facts = trials.drop_duplicates("model").set_index("model")[["pretraining", "parameters"]]
    scores = model_scores(ranker, facts, {})
    groups = dict(iter(trials.groupby(["family", "dataset", "objective", trials["test"].notna()])))
    sizes = pd.Series([key[0] for key in groups]).value_counts()
    return {
        key: Study(traits_of(rows, scores), scores, [result_of(row) for row in rows.itertuples()], 1 / sizes[key[0]])
        for key, rows in groups.items()
    }


def result_of(row: Any) -> Result:
    """On the test split, if the trial was run to measure it."""
    held_out = held_out_result_of(row)
    return held_out if pd.isna(row.test) else held_out._replace(value=row.test, images=int(row.test_images))


def held_out_result_of(row: Any) -> Result:
    setup = Setup(row.model, *(int(getattr(row, name)) for name in Setup._fields[1:]))
    return Result(setup, row.held_out, int(row.held_out_images), row.baseline)


def first_trial(rows: pd.DataFrame, scores: dict[str, float]) -> Any:
    """The one that `train` would begin with."""
    return min(rows.itertuples(), key=lambda row: (row.samples, -scores[row.model], row.size, row.images))


def traits_of(rows: pd.DataFrame, scores: dict[str, float]) -> Traits:
    first = first_trial(rows, scores)
    return Traits.of(first.side, held_out_result_of(first), None if pd.isna(first.last_layer) else first.last_layer)
