"""One suite of checks over every ranker, and the fused ranker against a plain reference."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from metarank_core.samples import IMPORTED, QUICK_PROBE
from metarank_core.selection import METHODS
from metarank_core.selection.backtest.predictions import RIVALS
from metarank_core.selection.fused import ranker as fused
from metarank_core.selection.history import History
from metarank_core.selection.history_arrays import candidates_of, history_arrays
from tests.selection.synthetic import accuracies_of, copied, empty_history, fitted, joined, make_history, target_of

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
RANKERS = {name: type(getattr(fitted(empty_history()), name)) for name in METHODS} | RIVALS
every_ranker = pytest.mark.parametrize("ranker", RANKERS.values(), ids=RANKERS)
HISTORY, FUTURE = make_history(16), make_history(10, seed=1)
TARGET = target_of(FUTURE, "d00")


def predicted(ranker, history, target=TARGET):
    return ranker.fit(history_arrays(history)).predict(candidates_of(target))


@every_ranker
def test_it_orders_new_datasets_far_better_than_chance(ranker):
    fit = ranker.fit(history_arrays(HISTORY))
    taus = [
        stats.kendalltau(fit.predict(candidates_of(target_of(FUTURE, key))), accuracies_of(FUTURE, key)).statistic
        for key in FUTURE.datasets.index
    ]
    assert np.mean(taus) > 0.4


@every_ranker
def test_the_order_of_rows_decides_nothing(ranker):
    backwards = History(**{name: rows.iloc[::-1] for name, rows in vars(HISTORY).items()})
    shuffled = replace(TARGET, scores=TARGET.scores.iloc[::-1], models=TARGET.models.iloc[::-1])
    np.testing.assert_allclose(predicted(ranker, backwards, shuffled), predicted(ranker, HISTORY))


@every_ranker
def test_a_family_counts_once(ranker):
    once, often = (predicted(ranker, history) for history in (HISTORY, copied(HISTORY, "d03", 10)))
    assert np.argsort(once).tolist() == np.argsort(often).tolist()


@every_ranker
@pytest.mark.parametrize("damage", ["empty", "equal accuracies", "one model", "equal scores", "no scores", "no meta"])
def test_a_degenerate_history_gives_a_number_or_nan_for_each_model(ranker, damage):
    changes = {
        "empty": vars(empty_history()),
        "equal accuracies": {"accuracies": HISTORY.accuracies.assign(accuracy=100.0)},
        "one model": {"accuracies": HISTORY.accuracies.query("model == 'm0'")},
        "equal scores": {"scores": HISTORY.scores.assign(score=1.0)},
        "no scores": {"scores": HISTORY.scores.iloc[:0]},
        "no meta": {"meta_features": HISTORY.meta_features * np.nan},
    }
    scores = predicted(ranker, replace(HISTORY, **changes[damage]))
    assert scores.shape == (6,)
    assert not np.isinf(scores).any()


@every_ranker
def test_it_takes_one_candidate_an_unknown_one_and_unscored_ones(ranker):
    stranger = replace(TARGET, models=TARGET.models.rename({"m5": "new"}), scores=TARGET.scores.replace("m5", "new"))
    alone, unscored = replace(TARGET, models=TARGET.models.loc[["m2"]]), replace(TARGET, scores=TARGET.scores.iloc[:0])
    assert np.isfinite(predicted(ranker, HISTORY, stranger)[:5]).all()
    assert np.isfinite(predicted(ranker, HISTORY, alone)).tolist() == [True]
    assert len(predicted(ranker, HISTORY, unscored)) == 6


def z_scores(values):
    scores = stats.norm.ppf((values.rank() - 0.5) / values.count())
    return (scores - scores.mean()) / scores.std()


def test_the_fused_ranker_matches_a_dense_regression_written_out():
    parts = [
        make_history(5, origin="starter", prefix="s"),
        make_history(3, seed=2, recipe="long", weight=0.5),
        make_history(3, seed=3, prefix="i", origin="imported"),
    ]
    imported = parts[2].scores[parts[2].scores["metric"] != QUICK_PROBE].assign(sample=IMPORTED)
    history = joined(*parts[:2], replace(parts[2], scores=imported))
    facts = history.models.assign(parameters=np.arange(1, 7) * 5e6, pretraining=["imagenet-1k", "image-text"] * 3)
    history = replace(history, models=facts, accuracies=history.accuracies.sample(frac=0.85, random_state=0))
    target = replace(TARGET, models=facts, recipe="long")

    def probes(scores):
        skills = scores.query("metric == 'depth_probe' and sample == 128").set_index("model")["score"]
        return np.log((skills + 0.02) / (1.02 - skills))

    own = [probes(scores) for _, scores in history.scores.query("sample == 128").groupby("dataset")]
    usual = pd.concat([each - each.mean() for each in own], axis=1).mean(axis=1)

    def row(model, scores, is_users, recipe):
        imported = scores.query("sample == @IMPORTED").pivot(index="model", columns="metric", values="score")
        return {
            f"model {model}": 1,
            f"user's {model}": is_users,
            f"{recipe} {model}": recipe != "default",
            "probe": probes(scores).get(model, usual[model]),
            "imported scores": imported.apply(z_scores).mean(axis=1)[model] if len(imported) else 0,
            "usual probe": usual[model],
            "large pretraining": facts.loc[model, "pretraining"] == "image-text",
        }

    rows, responses, weights = [], [], []
    for (dataset, recipe), runs in history.accuracies.groupby(["dataset", "recipe"]):
        scores = history.scores[history.scores["dataset"] == dataset]
        rows += [row(model, scores, dataset[0] != "s", recipe) | {f"study {dataset}": 1} for model in runs["model"]]
        responses += z_scores(runs["accuracy"]).tolist()
        weights += runs["weight"].tolist()
    design = pd.DataFrame(rows).astype(float).fillna(0)
    deviations = {"model": fused.USUAL, "study": 1e4}
    priors = [fused.SLOPES.get(name, (0, deviations.get(name.split()[0], fused.ADDED))) for name in design]
    means, spreads = np.array(priors).T
    weighted = design.to_numpy().T * weights / fused.NOISE**2
    solution = np.linalg.solve(weighted @ design + np.diag(spreads**-2), weighted @ responses + means / spreads**2)
    asked = pd.DataFrame([row(model, target.scores, True, "long") for model in facts.index]).astype(float)
    expected = asked.reindex(columns=design.columns).fillna(0) @ solution
    np.testing.assert_allclose(predicted(fused.FusedRanker, history, target), expected, atol=1e-5)
