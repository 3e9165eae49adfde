"""The planner of `train`, replayed on the starter's trials. It runs no network.

python -m benchmarks.planning
"""

import numpy as np
import pandas as pd

from metarank_core.metadb.history import Knowledge
from metarank_core.selection.backtest.replay import replay
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history_arrays import history_arrays
from metarank_core.selection.planning.forecast import SLOPES, Forecaster
from metarank_core.selection.planning.studies import studies_of

BUDGETS = (2, 4, 10)


def main() -> None:
    starter = Knowledge.starter()
    trials = starter.trials()
    ranker = FusedRanker.fit(history_arrays(starter.history("accuracy")))
    recipes = trials["recipe"].str.partition("@")[0]
    print(pd.crosstab(trials["model"], recipes).to_string(), end="\n\n")

    forecaster = Forecaster.fit(studies_of(trials, ranker).values())
    slopes = {"prior": [slope.mean for slope in SLOPES.values()], "fitted": forecaster.slopes}
    slopes["error"] = np.sqrt(forecaster.covariance.diagonal())
    print(pd.DataFrame(slopes, index=list(SLOPES)).round(2).to_string(), end="\n\n")

    families = replay(trials, ranker, BUDGETS).groupby(["budget", "family"]).mean(numeric_only=True)
    table = families.groupby("budget").mean()
    table["lead"] = table["planner"] - table["single"]
    table["error"] = (families["planner"] - families["single"]).groupby("budget").sem()
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
