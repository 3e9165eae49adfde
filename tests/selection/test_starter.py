"""The selector on the history that ships. The floors catch a regression; they are not the measured figures."""

from dataclasses import replace

import pandas as pd
import pytest

from metarank_core.metadb.history import starter_history
from metarank_core.metrics.frozen import Frozen
from metarank_core.samples import QUICK_PROBE
from metarank_core.selection.backtest.folds import backtest
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history import Target
from metarank_core.selection.history_arrays import candidates_of, history_arrays
from tests.selection.synthetic import fitted, target_of


@pytest.mark.slow
def test_held_out_quality():
    result = backtest(starter_history())
    tau = {name: method.tau for name, method in (result.methods | result.scenarios).items()}
    assert tau["fused"] > max(0.795, tau["metarank"])
    assert tau["metarank"] > 0.7
    assert tau["empty_history"] > 0.6
    assert result.calibration.top_error.value < 4.5
    assert result.calibration.top_width.value < 20
    assert 0.84 <= result.calibration.coverage.value <= 0.95
    assert 0.85 <= result.calibration_without_test.coverage.value <= 0.95


def test_pictures_and_classes_that_the_measurement_left_out_move_and_widen_the_forecast():
    history = starter_history()
    selector, candidates = fitted(history), candidates_of(target_of(history, history.datasets.index[0], 128))
    whole = Frozen(left_out=0.7, held_out=0.7, halved=0.63, high=0.75, picture_share=1, class_share=1, baseline=1)
    usual, more_pictures, more_classes = (
        selector.forecast(candidates, "vit_small_patch14_dinov2.lvd142m", replace(whole, **changes)).models[0]
        for changes in ({}, {"picture_share": 0.01}, {"picture_share": 0.1, "class_share": 0.1})
    )
    assert more_classes.expected_accuracy < usual.expected_accuracy < more_pictures.expected_accuracy
    assert more_classes.high - more_classes.low > usual.high - usual.low


@pytest.mark.parametrize(("skill", "wins"), [(0.8, True), (0.7, False)])
def test_an_unknown_model_overtakes_the_favourite_with_a_clearly_better_probe(skill, wins):
    history = starter_history()
    models = history.models.loc[["vit_small_patch14_dinov2.lvd142m"] * 2].set_axis(
        ["new", "vit_small_patch14_dinov2.lvd142m"]
    )
    scores = pd.DataFrame({"model": models.index, "sample": 128, "metric": QUICK_PROBE, "score": [skill, 0.7]})
    new, favourite = FusedRanker.fit(history_arrays(history)).predict(candidates_of(Target({}, scores, models)))
    assert (new > favourite) == wins
