import json
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from metarank_core.errors import InputError
from metarank_core.samples import IMPORTED, QUICK_PROBE
from metarank_core.selection.backtest.folds import backtest, held_out_predictions, utilities
from metarank_core.selection.backtest.judging import METHODS
from metarank_core.selection.history_arrays import history_arrays
from tests.selection.synthetic import copied, empty_history, joined, make_history

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


@pytest.fixture(scope="module")
def history():
    plain = make_history(6, samples=(128, 512))
    embedding = pd.DataFrame(np.random.default_rng(0).random((6, 3)), plain.datasets.index)
    return replace(plain, meta_features=plain.meta_features.join(embedding.add_prefix("task2vec:")))


@pytest.fixture(scope="module")
def result(history):
    return backtest(history)


def test_shuffling_a_held_out_familys_accuracies_changes_none_of_its_predictions(history):
    def predictions(one):
        folds = held_out_predictions(one, history_arrays(one))
        return [
            (found.forecasts, found.picks, {k: v.tolist() for k, v in (found.rankings | found.scenarios).items()})
            for _, found in (next(folds) for _ in range(3))
        ]

    with_copy = copied(history, "d00", 1)
    runs = with_copy.accuracies.reset_index(drop=True)
    family = runs["dataset"].str.startswith("d00")
    shuffled = runs.copy()
    shuffled.loc[family, "accuracy"] = np.random.default_rng(0).permutation(runs.loc[family, "accuracy"] / 2)
    before, after = predictions(with_copy), predictions(replace(with_copy, accuracies=shuffled))
    assert before[:2] == after[:2]
    # The next dataset learns from that family, which shows that the comparison can fail.
    assert before[2] != after[2]


def test_every_method_is_reported_in_plain_values(result):
    assert list(result.methods) == [*METHODS, "depth_probe", "noise", "prior", "sharp"]
    assert list(result.scenarios) == ["hidden_model", "no_model_history", "empty_history"]
    assert [name for name, method in result.methods.items() if method.partial] == ["decision_tree"]
    assert result.methods["isac"].p_against_metarank is not None
    assert result.methods["decision_tree"].spearman is None
    assert json.loads(json.dumps(asdict(result), allow_nan=False))["compute_unit"] == "runs"


def test_fixed_metrics_static_and_oracle_match_a_direct_calculation():
    history = make_history(7)
    found = backtest(history, quick=True).methods
    accuracy = history.accuracies.pivot(index="dataset", columns="model", values="accuracy")
    scores = history.scores[history.scores["metric"] != QUICK_PROBE].pivot(
        index=["metric", "dataset"], columns="model", values="score"
    )
    static = pd.DataFrame({key: accuracy.drop(key).rank(axis=1).mean() for key in accuracy.index}).T
    taus = {}
    for name, table in {"static": static, **{q: scores.loc[q] for q in scores.index.levels[0]}}.items():
        taus[name] = [stats.weightedtau(table.loc[key], row).statistic for key, row in accuracy.iterrows()]
        regrets = accuracy.max(axis=1) - accuracy.where(table.eq(table.max(axis=1), axis=0)).mean(axis=1)
        assert found[name].tau == pytest.approx(np.mean(taus[name]))
        assert found[name].tau_error == pytest.approx(stats.sem(taus[name]))
        assert found[name].regret == pytest.approx(regrets.mean())
    assert found["oracle"].tau == pytest.approx(pd.DataFrame(taus).drop(columns="static").max(axis=1).mean())


def test_a_family_counts_once_in_the_means(history):
    once, often = (backtest(one, quick=True) for one in (history, copied(history, "d02", 5)))
    assert len(often.datasets) == 11
    for name in ("fused", "static", "sharp"):
        assert (often.methods[name].tau, often.methods[name].families) == (pytest.approx(once.methods[name].tau), 6)


def test_verifying_more_models_costs_more_and_loses_less(history):
    timed = backtest(replace(history, accuracies=history.accuracies.assign(seconds=30.0)), quick=True)
    curve = timed.curves["static"]
    assert (timed.compute_unit, [point.compute for point in curve]) == ("seconds", [30, 60, 90, 120, 150, 180])
    regrets = [point.regret for point in curve]
    assert regrets == sorted(regrets, reverse=True)
    assert (regrets[0], regrets[-1]) == (pytest.approx(timed.methods["static"].regret), 0)


def test_quick_mode_is_bounded_and_calibrated():
    calls = []
    result = backtest(make_history(60), lambda done, total: calls.append((done, total)), quick=True)
    assert len(result.datasets) == 25
    assert calls == [(done, 9) for done in range(10)]
    assert not result.scenarios
    assert "isac" not in result.methods
    assert 0.8 <= result.calibration.coverage.value <= 0.99
    assert result.calibration_without_test.top_width.value > result.calibration.top_width.value
    assert result.calibration.shortlist_coverage.value >= 0.8


def test_a_ragged_mixed_history(history):
    imported = make_history(3, seed=3, prefix="i", origin="imported", recipe="theirs")
    scores = imported.scores.assign(sample=IMPORTED, metric="imported:" + imported.scores["metric"])
    bare = make_history(1, seed=4, prefix="bare")
    mixed = joined(history, replace(imported, scores=scores), replace(bare, scores=bare.scores.iloc[:0]))
    mixed = replace(mixed, accuracies=mixed.accuracies.sample(frac=0.8, random_state=0))
    found = backtest(mixed).methods
    assert [found[name].families for name in ("fused", "metarank", "sharp", "imported:sharp")] == [10, 9, 6, 3]
    assert found["fused"].tau > found["noise"].tau + 0.3


@pytest.mark.parametrize("short", [empty_history(), copied(make_history(2), "d00", 3), make_history(5, models=1)])
def test_too_little_history_is_refused(short):
    with pytest.raises(InputError, match="at least 3 unrelated datasets"):
        backtest(short)


def test_the_utility_table(history):
    flat = history.scores["score"].mask(history.scores["metric"] == "noise", 1.0)
    table = utilities(replace(history, scores=history.scores.assign(score=flat)))
    assert len(table) == 6 * 2 * 4
    assert (table["constant"] == (table["metric"] == "noise")).all()
    assert (table.loc[table["constant"], "utility"] == 0).all()
    assert set(utilities(history, 512)["sample"]) == {512}
    assert list(utilities(empty_history())) == ["dataset", "sample", "metric", "utility", "constant"]
