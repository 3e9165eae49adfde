"""Replay the planner on the history's trials, leaving out one family of datasets at a time."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from metarank_core.datasets.splitting import VALIDATION_SHARE
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.planning.forecast import Forecaster, Study
from metarank_core.selection.planning.planner import Option, Planner
from metarank_core.selection.planning.studies import first_trial, held_out_result_of, studies_of


def replay(trials: pd.DataFrame, ranker: FusedRanker, budgets: Sequence[float]) -> pd.DataFrame:
    """For each dataset and budget, the test metric of the `planner`, of the best `single` recipe, and in `hindsight`.

    A budget is a multiple of the time of the dataset's first trial, so that it is as tight on any dataset and machine.
    """
    tested = trials[trials["test"].notna()].assign(arm=lambda rows: rows["model"] + " " + rows["recipe"])
    studies = studies_of(tested, ranker)
    found = []
    for (family, dataset, objective, _), study in studies.items():
        forecaster = Forecaster.fit(each for key, each in studies.items() if key[0] != family)
        rows = tested[(tested["dataset"] == dataset) & (tested["objective"] == objective)]
        first = first_trial(rows, dict(study.scores))
        usual = _usual_leads(tested[tested["family"] != family], first.arm)
        for budget in budgets:
            seconds = budget * (first.seconds + first.test_seconds)
            fitting = rows[rows["seconds"] + rows["test_seconds"] <= seconds]
            single = max(fitting.itertuples(), key=lambda row: usual.get(row.arm, -100))
            planned = _planned(rows, first, forecaster, study, seconds)
            found.append((first.name, family, budget, planned.test, single.test, fitting["test"].max()))
    return pd.DataFrame(found, columns=["name", "family", "budget", "planner", "single", "hindsight"])


def _usual_leads(rows: pd.DataFrame, reference: str) -> dict[str, float]:
    """Of each model and recipe over the reference, in points."""
    table = rows.pivot_table("test", "dataset", "arm")
    return table.sub(table[reference], axis=0).mean().dropna().to_dict() if reference in table else {}


def _planned(rows: pd.DataFrame, first: Any, forecaster: Forecaster, study: Study, seconds: float) -> Any:
    """The trial that `train` would end with. It sees held-out results only."""
    left = {held_out_result_of(row).setup: row for row in rows.itertuples() if row.Index != first.Index}
    results = [held_out_result_of(first)]
    best = first
    seconds -= first.seconds

    def options(seconds: float) -> list[Option]:
        return [
            Option(setup, row.recipe, row.seconds)
            for setup, row in left.items()
            if row.seconds + max(row.test_seconds, best.test_seconds) <= seconds
        ]

    while True:
        known = study._replace(results=results)
        planner = Planner(forecaster, known, held_out_result_of(best), round(VALIDATION_SHARE * first.images))
        if not (option := planner.next_option(options, seconds)):
            return best
        row = left.pop(option.setup)
        seconds -= row.seconds
        results.append(held_out_result_of(row))
        both_frozen = not (row.samples or best.samples)
        if row.held_out > best.held_out if both_frozen else row.validation >= best.validation:
            best = row
