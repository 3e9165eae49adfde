"""Back-test the rankers on the starter history and on published zoos.

    python -m benchmarks.ranking SHARED_PATH

SHARED_PATH/published holds accuracies.csv, scores.csv and datasets.csv, each with a `zoo` column.
"""

import argparse
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from metarank_core.metadb.history import starter_history
from metarank_core.samples import IMPORTED, PROBE, QUICK_PROBE
from metarank_core.selection.agreement import weighted_tau
from metarank_core.selection.arrays import Prior
from metarank_core.selection.backtest.folds import backtest, held_out_predictions, utilities
from metarank_core.selection.backtest.results import Backtest, MethodResult
from metarank_core.selection.backtest.significance import mean_and_error
from metarank_core.selection.fused import ranker
from metarank_core.selection.history import History
from metarank_core.selection.history_arrays import history_arrays

# The ranker was developed on these and on the starter.
DEVELOPMENT_ZOOS = ("chaves_benchmark", "logme_spider", "medmnist_archs", "glue", "hf_image", "hf_text")
# No choice was made on these.
UNTOUCHED_ZOOS = (
    "medmnist_sources",
    "sfda_spider_join",
    "emms_vit",
    "sfda_selfsup",
    "sfda_supervised",
    "spider_multisource",
)
DOMINANT_MODELS = "dinov2|convnext"


def published_history(folder: Path, zoo: str) -> History:
    tables = (pd.read_csv(folder / f"{name}.csv") for name in ("accuracies", "scores", "datasets"))
    accuracies, scores, datasets = (table[table["zoo"] == zoo].drop(columns="zoo") for table in tables)
    datasets = datasets.set_index("dataset")
    names = datasets.index
    return History(
        datasets=pd.DataFrame({"name": names, "family": names, "origin": "imported"}, index=names),
        meta_features=pd.get_dummies(datasets, columns=["domain"], prefix_sep="=").astype(float),
        accuracies=accuracies.assign(recipe=zoo, weight=1.0, seconds=np.nan),
        scores=scores.assign(sample=IMPORTED),
        models=pd.DataFrame(columns=["architecture", "family", "pretraining", "parameters"]),
    )


def without_dominant_models(history: History) -> History:
    accuracies, scores = (
        rows[~rows["model"].str.contains(DOMINANT_MODELS)] for rows in (history.accuracies, history.scores)
    )
    return replace(history, accuracies=accuracies, scores=scores)


def figure(value: float | None, error: float | None = None, digits: int = 3) -> str:
    if value is None:
        return ""
    return f"{value:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")


def show(title: str, rows: Mapping[str, Mapping[str, str]]) -> None:
    table = pd.DataFrame.from_dict(rows, orient="index").fillna("")
    print(f"\n{title}\n{table.loc[:, (table != '').any()].to_string()}", flush=True)


def row_of(result: MethodResult) -> dict[str, str]:
    return {
        "tau": figure(result.tau, result.tau_error),
        "regret": figure(result.regret, result.regret_error, 2),
        "metric rank": figure(result.metric_rank, digits=2),
        "Spearman": figure(result.spearman, digits=2),
        "p, fused": figure(result.p_against_fused),
        "p, metarank": figure(result.p_against_metarank),
    }


def lead(result: Backtest, method: str, rival: str) -> tuple[float, float | None]:
    """The paired difference in tau, whose standard error is far smaller than that of either tau."""
    return mean_and_error(np.array([one.tau[method] - one.tau[rival] for one in result.datasets]))


def report_suite() -> None:
    history = starter_history()
    result = backtest(history)
    show("The suite", {name: row_of(one) for name, one in result.methods.items()})
    show("The fused ranker with less history", {name: row_of(one) for name, one in result.scenarios.items()})
    pairs = [("fused", "static"), ("fused", "metarank"), ("fused", "fused_all_pictures")]
    pairs += [("metarank", rival) for rival in ("global_best", "isac", "alors", "metarank_task2vec")]
    show("Paired differences", {" - ".join(pair): {"tau": figure(*lead(result, *pair))} for pair in pairs})
    cases = {"as given": result.calibration, "test splits hidden": result.calibration_without_test}
    show(
        "Calibration",
        {
            case: {name: figure(one.value, one.error, 2) for name, one in vars(each).items()}
            for case, each in cases.items()
        },
    )
    show(
        "Regret after verifying the top models",
        {
            name: {f"top {point.verified}": figure(point.regret, digits=2) for point in curve[:4]}
            for name, curve in result.curves.items()
        },
    )
    means = utilities(history).pivot_table(index="metric", columns="sample", values="utility")
    show("Mean utility by sample size", means.map(figure).to_dict("index"))
    modest = backtest(without_dominant_models(history), quick=True)
    rows = {name: row_of(modest.methods[name]) for name in ("fused", "metarank", "static")}
    show("The suite without DINOv2 and ConvNeXt", rows)
    print(f"fused - static: {figure(*lead(modest, 'fused', 'static'))}")


def report_shortcuts() -> None:
    """What the default answer's two shortcuts cost: probing at 128 pixels, and skipping models."""
    history = starter_history()
    scores = history.scores
    own = scores[scores["metric"] == PROBE].assign(metric=QUICK_PROBE)
    at_own_size = replace(history, scores=pd.concat([scores[scores["metric"] != QUICK_PROBE], own]))
    rows = {}
    for size, each in {"128 pixels": history, "own size": at_own_size}.items():
        methods = backtest(each).methods
        rows[size] = {"skipping": figure(methods["fused"].tau), "all models": figure(methods["fused_all_pictures"].tau)}
    show("Tau of the fused ranker, by its shortcuts", rows)


def report_zoos(title: str, folder: Path, zoos: Iterable[str]) -> None:
    rows, estimates = {}, []
    for zoo in zoos:
        result = backtest(published_history(folder, zoo), quick=True)
        fused, static = result.methods["fused"], result.methods["static"]
        taus = {
            "fused": (fused.tau, fused.tau_error),
            "static": (static.tau, static.tau_error),
            "fused - static": lead(result, "fused", "static"),
        }
        estimates.append(list(taus.values()))
        rows[zoo] = {name: figure(*tau) for name, tau in taus.items()}
        rows[zoo] |= {name: figure(one.tau) for name, one in result.methods.items() if name in ("metarank", "oracle")}
        rows[zoo]["regrets"] = f"{fused.regret:.2f} / {static.regret:.2f}"
    values, errors = np.array(estimates, dtype=float).T
    means = zip(taus, values.mean(axis=1), np.linalg.norm(errors, axis=1) / len(estimates), strict=True)
    show(title, rows | {"mean": {name: figure(value, error) for name, value, error in means}})


def report_terms(folder: Path) -> None:
    """Each term of the fused ranker, taken out in turn."""
    suite, zoos, rows = starter_history(), [published_history(folder, zoo) for zoo in DEVELOPMENT_ZOOS], {}
    arrays = history_arrays(suite)
    for term in ("nothing", *ranker.SLOPES):
        with patch.dict(ranker.SLOPES, {term: Prior(0, 1e-6)} if term in ranker.SLOPES else {}):
            empty = ranker.FusedRanker.fit(arrays.only_datasets(np.zeros(len(arrays.datasets), dtype=bool)))
            held_out = list(held_out_predictions(suite, arrays, quick=True))
            accuracy = arrays.accuracy[arrays.main_study[[dataset for dataset, _ in held_out]]]
            rows[term] = {
                "suite": figure(
                    weighted_tau(np.array([each.rankings["fused"] for _, each in held_out]), accuracy).mean()
                ),
                "empty history": figure(
                    weighted_tau(np.array([empty.predict(each.candidates) for _, each in held_out]), accuracy).mean()
                ),
            }
            hidden = backtest(suite).scenarios if term in ("nothing", "usual probe") else {}
            rows[term] |= {name: figure(each.tau) for name, each in hidden.items() if name != "empty_history"}
            if term in ("nothing", "imported scores"):
                rows[term]["zoos"] = figure(np.mean([backtest(zoo, quick=True).methods["fused"].tau for zoo in zoos]))
    show("Tau without a term", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shared", type=Path, metavar="SHARED_PATH")
    shared = parser.parse_args().shared
    report_suite()
    report_shortcuts()
    report_terms(shared / "published")
    report_zoos("Published zoos used in development", shared / "published", DEVELOPMENT_ZOOS)
    report_zoos("Published zoos not used in development", shared / "published", UNTOUCHED_ZOOS)


if __name__ == "__main__":
    main()
