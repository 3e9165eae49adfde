from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from metarank_core.errors import InputError
from metarank_core.metrics.frozen import Frozen
from metarank_core.selection.history import History, Target
from metarank_core.selection.history_arrays import candidates_of
from tests.selection.synthetic import (
    accuracies_of,
    copied,
    empty_history,
    fitted,
    joined,
    make_history,
    target_of,
    without,
)

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
RISING = np.linspace(-1, 1, 6)
HISTORY, FUTURE = make_history(20), make_history(20, seed=1)
SELECTOR, TARGET = fitted(HISTORY), target_of(FUTURE, "d00")
FROZEN = Frozen(left_out=0.7, held_out=0.7, halved=0.62, high=0.75, picture_share=1, class_share=1, baseline=10)


def forecast(selector=SELECTOR, target=TARGET, frozen=FROZEN, anchor="m5", **options):
    return selector.forecast(candidates_of(target), anchor, frozen, **options)


def table(*arguments, **options):
    return pd.DataFrame(map(vars, forecast(*arguments, **options).models)).set_index("model")


def mean_agreement(selector, method="fused"):
    scores = {key: table(selector, target_of(FUTURE, key), method=method)["score"] for key in FUTURE.datasets.index}
    return np.mean([each.corr(accuracies_of(FUTURE, key), "kendall") for key, each in scores.items()])


def test_the_probe_corrects_the_static_ranking():
    assert mean_agreement(SELECTOR) > mean_agreement(SELECTOR, "static") + 0.05


def test_a_forecast_is_coherent():
    found, listed = table(), list(forecast().shortlist)
    assert found["expected_accuracy"].is_monotonic_decreasing
    assert ((found["low"] < found["expected_accuracy"]) & (found["expected_accuracy"] < found["high"])).all()
    assert found["chance_best"].sum() == pytest.approx(1)
    assert (
        found.loc[listed, "chance_best"].sum() >= 0.9 > found.loc[listed, "chance_best"].nlargest(len(listed) - 1).sum()
    )
    assert (found["history"] == 20).all()


def test_the_forecast_is_the_measurement_plus_the_gain_that_the_history_shows():
    # That history's fine-tuning adds half a logit, which takes a skill of 0.7 to 0.79.
    assert table().loc["m5", "expected_accuracy"] == pytest.approx(10 + 90 * 0.79, abs=3)


@pytest.mark.parametrize("held_out", [0.0, 0.3, 0.99, np.nan])
def test_the_measurement_moves_the_figures_and_never_the_order(held_out):
    found = table(frozen=replace(FROZEN, held_out=held_out))
    assert list(found.index) == list(table().index)
    assert abs(found["high"] - table()["high"]).max() > 1


def test_where_nothing_was_learnt_every_model_is_expected_to_guess():
    found = table(frozen=replace(FROZEN, left_out=0, held_out=0, high=0.05))
    assert found["expected_accuracy"].max() < 11
    assert found["low"].min() >= 10
    assert list(found.index) == list(table().index)


def test_another_method_changes_only_the_order():
    lacking = replace(TARGET, scores=TARGET.scores.query("metric != 'noise' or model != 'm5'"))
    fused, by_noise = (table(target=lacking, method=method) for method in ("fused", "noise"))
    assert by_noise["expected_accuracy"].to_dict() == fused["expected_accuracy"].to_dict()
    assert by_noise["score"].iloc[:-1].is_monotonic_decreasing
    assert by_noise.index[-1] == "m5"
    assert table(method="metarank")["score"].to_dict() == SELECTOR.metarank.choose(candidates_of(TARGET)).scores


def test_bad_requests_are_refused():
    with pytest.raises(InputError, match="No model has a score for 'nonsense'"):
        forecast(method="nonsense")
    with pytest.raises(InputError, match="no model to rank"):
        forecast(target=Target({}, pd.DataFrame(), pd.DataFrame()))


def test_measured_accuracies_are_shown_as_they_are_and_inform_the_others():
    before = table()
    after = table(measured={"m2": (lower := before.loc["m2", "low"])})
    assert after.loc["m2", ["expected_accuracy", "low", "high"]].tolist() == [lower] * 3
    assert after.index[after["measured"]].tolist() == ["m2"]
    assert after.loc["m3", "expected_accuracy"] < before.loc["m3", "expected_accuracy"] - 1
    assert after.loc["m3", "high"] - after.loc["m3", "low"] < before.loc["m3", "high"] - before.loc["m3", "low"]


def test_with_everything_measured_the_best_is_certain():
    found = forecast(measured={"m0": 100, "m1": 100, "m2": 0, "m3": 50, "m4": 60, "m5": 70})
    assert [model.chance_best for model in found.models] == [0.5, 0.5, 0, 0, 0, 0]
    assert found.shortlist == ("m0", "m1")


def test_a_model_without_history_is_ranked_by_its_probe_with_a_wider_range():
    ignorant = fitted(without(HISTORY, "model", "m4"))
    assert mean_agreement(ignorant) > mean_agreement(SELECTOR) - 0.1
    others = accuracies_of(FUTURE, "d00").drop("m4").to_dict()
    new, known = (table(one, measured=others).loc["m4"] for one in (ignorant, SELECTOR))
    assert new["history"] == 0
    assert new["high"] - new["low"] > known["high"] - known["low"]


def test_ragged_history_is_compared_within_datasets():
    history = make_history(30, quality=RISING)
    runs = history.accuracies
    ease = runs.groupby("dataset")["accuracy"].transform("mean").rank(pct=True)
    # Weak models met only easy datasets, so mean accuracies give the wrong order.
    kept = runs[(runs["model"].str[1].astype(int) - 5 * (1 - ease)).abs() <= 1.5]
    assert not kept.groupby("model")["accuracy"].mean().is_monotonic_increasing
    found = table(fitted(replace(history, accuracies=kept)), replace(TARGET, scores=TARGET.scores.iloc[:0]))
    assert list(found.index) == ["m5", "m4", "m3", "m2", "m1", "m0"]


@pytest.mark.parametrize("recipe", ["default", "theirs"])
def test_own_results_come_to_outweigh_the_starter(recipe):
    target = replace(target_of(make_history(quality=RISING, seed=1), "d00"), recipe=recipe)
    starter = make_history(22, quality=RISING, origin="starter", prefix="s")

    def lead_of_m0(own_datasets):
        own = make_history(own_datasets, quality=-RISING, seed=2, recipe=recipe)
        # The scores are as they were for the starter, so they cannot explain the reversal.
        own = replace(own, scores=make_history(own_datasets, quality=RISING, seed=2).scores)
        expected = table(fitted(joined(starter, own)), target)["expected_accuracy"]
        return expected["m0"] - expected["m5"]

    assert lead_of_m0(0) < 0 < lead_of_m0(4)
    assert lead_of_m0(0) < lead_of_m0(1) < lead_of_m0(8)


def test_the_forecast_is_for_the_recipe_that_is_asked_for():
    quick = make_history(3, seed=2, prefix="q", recipe="quick")
    quick = replace(quick, accuracies=quick.accuracies.assign(accuracy=quick.accuracies["accuracy"] / 3))
    mixed = fitted(joined(HISTORY, quick))
    usual, short, unknown = (table(mixed, replace(TARGET, recipe=name)).loc["m5"] for name in ("default", "quick", "?"))
    assert usual["expected_accuracy"] == pytest.approx(table().loc["m5", "expected_accuracy"], abs=0.1)
    assert short["expected_accuracy"] < usual["expected_accuracy"] - 20
    assert unknown["high"] - unknown["low"] > 2 * (usual["high"] - usual["low"])


def test_a_family_counts_once():
    pd.testing.assert_frame_equal(table(), table(fitted(copied(HISTORY, "d03", 30))), atol=1e-6)


@pytest.mark.parametrize("datasets", [0, 1, 2])
def test_little_history_still_orders_the_models(datasets):
    assert mean_agreement(fitted(make_history(datasets) if datasets else empty_history())) > 0.6


@pytest.mark.parametrize("method", ["metarank", "static"])
def test_a_method_that_cannot_answer_falls_back(method):
    assert forecast(fitted(History(*[pd.DataFrame()] * 5)), method=method).method == "fused"


def test_models_that_tie_are_said_to():
    found = forecast(fitted(empty_history()), replace(TARGET, scores=TARGET.scores.assign(score=0.8)))
    assert (found.tied, len(found.shortlist)) == (True, 6)
    assert [model.chance_best for model in found.models] == pytest.approx([1 / 6] * 6)


def test_accuracies_at_the_ceiling_keep_their_order():
    assert list(table(frozen=replace(FROZEN, left_out=1, held_out=1, picture_share=1e-9)).index) == list(table().index)


def test_weaker_candidates_move_no_figure():
    fewer = table(target=replace(TARGET, models=TARGET.models.drop(["m0", "m1"])))
    assert fewer["expected_accuracy"].to_dict() == pytest.approx(table()["expected_accuracy"][fewer.index].to_dict())
