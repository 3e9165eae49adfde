import dataclasses
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from metarank_core.errors import InputError
from metarank_core.selection.history import History, Target
from metarank_core.selection.selector import fit_selector
from tests.selection.synthetic import (
    accuracies_of,
    copied,
    empty_history,
    joined,
    make_history,
    target_of,
    without,
)

pytestmark = pytest.mark.filterwarnings("error")
RISING = np.linspace(-1, 1, 6)


@pytest.fixture(scope="module")
def history():
    return make_history(20)


@pytest.fixture(scope="module")
def selector(history):
    return fit_selector(history)


@pytest.fixture(scope="module")
def future():
    return make_history(20, seed=1)


@pytest.fixture
def target(future):
    return target_of(future, "d00")


def table(forecast):
    return pd.DataFrame(map(vars, forecast.models)).set_index("model")


def unscored(target):
    return replace(target, scores=target.scores.iloc[:0])


def mean_agreement(selector, future, method="fused"):
    return np.mean(
        [
            table(selector.forecast(target_of(future, key), method=method))["score"].corr(
                accuracies_of(future, key), "kendall"
            )
            for key in future.datasets.index
        ]
    )


def test_scores_correct_the_static_ranking(selector, future):
    assert mean_agreement(selector, future) > mean_agreement(selector, future, "static") + 0.1


def test_a_forecast_is_coherent(selector, target):
    forecast = selector.forecast(target)
    found = table(forecast)
    assert found["expected_accuracy"].is_monotonic_decreasing
    assert ((found["low"] < found["expected_accuracy"]) & (found["expected_accuracy"] < found["high"])).all()
    assert found["chance_best"].sum() == pytest.approx(1)
    listed = found.loc[list(forecast.shortlist), "chance_best"]
    assert listed.sum() >= 0.9 > listed.sum() - listed.min()
    assert (found["history"] == 20).all()
    assert (forecast.recipe, forecast.unfamiliar, forecast.tied, forecast.notes) == ("full", None, False, ())


def test_the_order_of_rows_decides_nothing(history, selector, target):
    backwards = History(**{name: rows.iloc[::-1] for name, rows in vars(history).items()})
    shuffled = replace(target, scores=target.scores.iloc[::-1], models=target.models.iloc[::-1])
    assert fit_selector(backwards).forecast(shuffled) == selector.forecast(target)


def test_another_method_changes_only_the_order(selector, target):
    lacking = replace(target, scores=target.scores.query("metric != 'noise' or model != 'm5'"))
    fused, by_noise = (table(selector.forecast(lacking, method=method)) for method in ("fused", "noise"))
    assert by_noise["expected_accuracy"].to_dict() == fused["expected_accuracy"].to_dict()
    assert by_noise["score"].iloc[:-1].is_monotonic_decreasing
    assert selector.forecast(lacking, method="noise").models[-1].score is None
    by_paper = table(selector.forecast(target, method="metarank"))
    assert by_paper["score"].to_dict() == selector.choose_metric(target).scores


def test_bad_requests_are_refused(selector, target):
    with pytest.raises(InputError, match="No model has a score for 'nonsense'"):
        selector.forecast(target, method="nonsense")
    with pytest.raises(InputError, match="between 0 and 100"):
        selector.forecast(target, {"m0": float("nan")})
    with pytest.raises(InputError, match="no model to rank"):
        selector.forecast(Target({}, pd.DataFrame(), pd.DataFrame()))


def test_measured_accuracies_are_shown_as_they_are_and_inform_the_others(selector, target):
    before = table(selector.forecast(target))
    lower = before.loc["m2", "low"]
    after = table(selector.forecast(target, {"m2": lower}))
    assert after.loc["m2", ["expected_accuracy", "low", "high"]].tolist() == [lower] * 3
    assert after.index[after["measured"]].tolist() == ["m2"]
    assert after.loc["m3", "expected_accuracy"] < before.loc["m3", "expected_accuracy"] - 1
    assert after.loc["m3", "high"] - after.loc["m3", "low"] < before.loc["m3", "high"] - before.loc["m3", "low"]


def test_with_everything_measured_the_best_is_certain(selector, target):
    forecast = selector.forecast(target, {"m0": 100, "m1": 100, "m2": 0, "m3": 50, "m4": 60, "m5": 70})
    assert [model.chance_best for model in forecast.models] == [0.5, 0.5, 0, 0, 0, 0]
    assert forecast.shortlist == ("m0", "m1")


def test_a_model_without_history_is_ranked_by_its_scores_with_a_wider_interval(history, selector, future):
    ignorant = fit_selector(without(history, "model", "m5"))
    assert mean_agreement(ignorant, future) > mean_agreement(selector, future) - 0.1
    target, others = target_of(future, "d00"), accuracies_of(future, "d00").drop("m5").to_dict()
    new, known = (table(one.forecast(target, others)).loc["m5"] for one in (ignorant, selector))
    assert new["history"] == 0
    assert new["high"] - new["low"] > known["high"] - known["low"]
    assert "Without history, and so less certain: m5." in ignorant.forecast(target).notes


def test_facts_rank_models_that_have_neither_history_nor_scores():
    history = make_history(quality=[-1, -1, -1, 1, 1, 1])
    facts = history.models.assign(pretraining=["small"] * 3 + ["large"] * 3)
    strangers = facts.loc[["m0", "m5"]].set_axis(["a", "b"])
    forecast = fit_selector(replace(history, models=facts, scores=history.scores.iloc[:0])).forecast(
        Target({}, pd.DataFrame(), strangers)
    )
    assert forecast.models[0].model == "b"
    assert forecast.models[0].chance_best > 0.7


def test_a_users_metric_is_learnt_whatever_its_name_and_scale(history, future):
    def only_theirs(one):
        return replace(one, scores=one.scores.query("metric == 'sharp'").assign(metric="mine"))

    selector = fit_selector(only_theirs(history))
    assert "mine" in selector.needed_metrics({}, 128)
    assert mean_agreement(selector, only_theirs(future)) > mean_agreement(selector, future, "static") + 0.1


def test_meta_features_tell_which_model_suits_a_dataset(history, target):
    edges = history.accuracies["dataset"].map(history.meta_features["edges"])
    shift = np.where(history.accuracies["model"] == "m3", 40 * (edges - 0.5), 0)
    runs = history.accuracies.assign(accuracy=history.accuracies["accuracy"] * 0.7 + shift)
    selector = fit_selector(replace(history, accuracies=runs))
    smooth, busy = (selector.forecast(unscored(replace(target, meta_features={"edges": e}))) for e in (0, 1))
    assert (smooth.models[-1].model, busy.models[0].model) == ("m3", "m3")


def test_ragged_history_is_compared_within_datasets(target):
    history = make_history(30, quality=RISING)
    runs = history.accuracies
    ease = runs.groupby("dataset")["accuracy"].transform("mean").rank(pct=True)
    number = runs["model"].str[1].astype(int)
    # Weak models met only easy datasets, so mean accuracies give the wrong order.
    kept = runs[(number - 5 * (1 - ease)).abs() <= 1.5]
    assert not kept.groupby("model")["accuracy"].mean().is_monotonic_increasing
    forecast = fit_selector(replace(history, accuracies=kept)).forecast(unscored(target))
    assert [model.model for model in forecast.models] == ["m5", "m4", "m3", "m2", "m1", "m0"]


@pytest.mark.parametrize("recipe", ["full", "theirs"])
def test_own_results_come_to_outweigh_the_starter(recipe):
    target = target_of(make_history(quality=RISING, seed=1), "d00")
    starter = make_history(22, quality=RISING, origin="starter", prefix="s")

    def lead_of_m0(own_datasets):
        own = make_history(own_datasets, quality=-RISING, seed=2, recipe=recipe)
        # The scores are as they were for the starter, so they cannot explain the reversal.
        own = replace(own, scores=make_history(own_datasets, quality=RISING, seed=2).scores)
        forecast = fit_selector(joined(starter, own)).forecast(target)
        assert forecast.recipe == (recipe if own_datasets else "full")
        expected = table(forecast)["expected_accuracy"]
        return expected["m0"] - expected["m5"]

    assert lead_of_m0(0) < 0 < lead_of_m0(4)
    assert lead_of_m0(0) < lead_of_m0(1) < lead_of_m0(8)


def test_short_trials_never_outweigh_a_full_recipe(target):
    starter = make_history(6, quality=RISING, origin="starter", prefix="s")
    trials = make_history(40, quality=-RISING, seed=2, recipe="trial", weight=0.05)
    trials = replace(trials, accuracies=trials.accuracies.assign(accuracy=trials.accuracies["accuracy"] / 4))
    alone, mixed = (fit_selector(one).forecast(target) for one in (starter, joined(starter, trials)))
    assert (mixed.recipe, mixed.models[0].model) == ("full", alone.models[0].model)
    assert mixed.models[0].expected_accuracy == pytest.approx(alone.models[0].expected_accuracy, abs=4)


def test_a_family_counts_once(history, selector, target):
    once, often = (table(one.forecast(target)) for one in (selector, fit_selector(copied(history, "d03", 30))))
    pd.testing.assert_frame_equal(once, often, atol=1e-6)


@pytest.mark.parametrize("datasets", [0, 1, 2])
def test_little_history_gives_an_answer_and_says_so(datasets, future):
    selector = fit_selector(make_history(datasets) if datasets else empty_history())
    assert "probe" in selector.needed_metrics({}, 128)
    assert "default assumptions" in selector.forecast(target_of(future, "d00")).notes[0]
    assert mean_agreement(selector, future) > 0.6


def test_a_method_that_cannot_answer_falls_back_and_says_so(target):
    selector = fit_selector(History(*[pd.DataFrame()] * 5))
    for method in ("metarank", "static"):
        forecast = selector.forecast(target, method=method)
        assert forecast.method == "fused"
        assert "The order is the fused ranker's." in forecast.notes[-1]


@pytest.mark.parametrize("damage", ["equal accuracies", "one model", "equal scores", "no scores", "no meta"])
def test_degenerate_histories_give_finite_answers(damage, history, target):
    changes = {
        "equal accuracies": {"accuracies": history.accuracies.assign(accuracy=100.0)},
        "one model": {"accuracies": history.accuracies.query("model == 'm0'")},
        "equal scores": {"scores": history.scores.assign(score=1.0)},
        "no scores": {"scores": history.scores.iloc[:0]},
        "no meta": {"meta_features": history.meta_features * np.nan},
    }
    found = table(fit_selector(replace(history, **changes[damage])).forecast(target))
    assert found[["low", "expected_accuracy", "high"]].stack().between(0, 100).all()
    assert found["chance_best"].sum() == pytest.approx(1)


def test_models_that_tie_are_said_to(target):
    forecast = fit_selector(empty_history()).forecast(replace(target, scores=target.scores.assign(score=0.8)))
    assert forecast.tied
    assert len(forecast.shortlist) == 6
    assert table(forecast)["chance_best"].tolist() == pytest.approx([1 / 6] * 6)


def test_accuracies_at_the_ceiling_keep_their_order(selector, target):
    vast = replace(target, meta_features={"classes": 2, "train_size": 1e30})
    forecast = selector.forecast(unscored(vast))
    assert (forecast.models[0].model, forecast.models[-1].model, forecast.tied) == ("m5", "m0", False)


def test_one_candidate(selector, target):
    forecast = selector.forecast(replace(target, models=target.models.loc[["m2"]]))
    assert (forecast.shortlist, forecast.models[0].chance_best, forecast.tied) == (("m2",), 1, False)


def test_an_accuracy_does_not_depend_on_the_other_candidates(selector, target):
    weakest = replace(target, models=target.models.loc[["m0", "m1"]])
    among_all, among_two = (table(selector.forecast(one))["expected_accuracy"] for one in (target, weakest))
    assert among_two["m0"] == pytest.approx(among_all["m0"], abs=3)


def test_a_selector_holds_only_plain_values(selector):
    def check(value):
        if dataclasses.is_dataclass(value):
            assert value.__dataclass_params__.frozen
            value = vars(value)
        if isinstance(value, dict):
            assert all(type(key) is str for key in value)
            value = tuple(value.values())
        if isinstance(value, tuple):
            for item in value:
                check(item)
        elif isinstance(value, np.ndarray):
            assert value.dtype.kind in "fiub"
        else:
            assert type(value) in (str, int, float, bool, type(None))

    check(selector)


def test_predicting_imports_nothing_heavy():
    script = """
import sys
from metarank_core.selection.selector import fit_selector
from tests.selection.synthetic import make_history, target_of
history = make_history(4)
fit_selector(history).forecast(target_of(history, "d00"), method="metarank")
print(sorted({"sklearn", "scipy.stats", "scipy.optimize", "torch"} & sys.modules.keys()))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], text=True, cwd=root).strip() == "[]"
