"""The planner of `train`, on made-up machines and results. No network is run."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metarank_core.metadb.history import starter_history
from metarank_core.portfolio import FIRST_RECIPE, PORTFOLIO
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history_arrays import history_arrays
from metarank_core.selection.planning.costs import Costs, Speed, ways_of
from metarank_core.selection.planning.forecast import SLOPES, Forecaster, Result, Setup, Study, Traits, percent
from metarank_core.selection.planning.planner import Option, Planner
from metarank_core.selection.planning.scores import facts_of, model_scores
from metarank_core.zoo.catalogue import prior
from metarank_core.zoo.resolve import resolve_models

SPECS = resolve_models("vit_small_patch14_dinov2.lvd142m,mobilenetv3_small_100,vit_base_patch14_dinov2.lvd142m")
SMALL, MOBILE, BASE = (spec.identity for spec in SPECS)
SCORES = {SMALL: 1.7, MOBILE: -0.7, BASE: 2.7}
UNTAUGHT = Forecaster.fit([])


def frozen(model=SMALL, size=126, images=500):
    return Setup(model, size, 0, images, images, 0)


def planned(seconds, rate=100, images=500, side=500, accuracy=75, others=()):
    """The planner after the first trial, and its options."""
    costs = Costs({spec.identity: Speed.nominal(spec, rate) for spec in SPECS}, 0.001, images, 32, 300)
    first = costs.first_option(ways_of(SPECS[:1], {FIRST_RECIPE: PORTFOLIO[FIRST_RECIPE]}, images), seconds).setup
    costs.extracted[first.model, first.size] = first.images
    result = Result(first, accuracy, first.images, 10)
    study = Study(Traits.of(side, result, accuracy), SCORES, [result, *others])
    ways = ways_of(SPECS, PORTFOLIO, images)
    return Planner(UNTAUGHT, study, result, images // 10), lambda left: list(
        costs.options(ways, left, first, first.images)
    )


def most_promising(seconds, **situation):
    planner, options = planned(seconds, **situation)
    return options(seconds)[planner.gains(options(seconds)).argmax()].setup


@given(st.integers(20, 4000), st.sampled_from([30, 100, 5000]), st.integers(40, 100_000), st.integers(12, 97))
def test_the_chosen_trial_fits_and_more_time_promises_no_less(seconds, rate, images, accuracy):
    planner, options = planned(seconds, rate, images, accuracy=accuracy)
    chosen = planner.next_option(options, seconds)
    assert chosen is None or chosen.seconds <= seconds
    assert chosen is None or 32 <= chosen.setup.head_images <= chosen.setup.images <= images
    shorter, longer = (planner.gains(options(left)).max(initial=0) for left in (seconds, 3 * seconds))
    assert longer >= shorter - 0.01


def test_ample_time_buys_a_larger_model_more_pixels_and_all_the_images():
    short, long = (most_promising(seconds, images=20_000) for seconds in (120, 10**7))
    assert short.model != BASE and short.size <= 224 and short.samples < 20_000
    assert (long.model, long.size > 224, long.images, long.samples > 20_000) == (BASE, True, 20_000, True)


def test_small_images_are_never_enlarged_beyond_the_usual_size():
    assert most_promising(10**5, side=64).size <= 224


def test_a_cheap_model_that_measures_as_well_gets_the_time():
    alike = Result(frozen(MOBILE, 128, 1000), 80, 1000, 10)
    behind = alike._replace(value=40)
    assert most_promising(120, images=15_000, others=[alike]).model == MOBILE
    assert most_promising(120, images=15_000, others=[behind]).model == SMALL


def test_nothing_is_tried_where_there_are_no_errors_left():
    planner, options = planned(3600, images=3000, accuracy=100)
    assert planner.next_option(options, 3600) is None


def test_a_weak_model_is_not_tried_where_it_could_win_only_by_luck():
    planner, _ = planned(600, images=100)
    weak = Option(Setup(MOBILE, 64, 64, 32, 32, 8), "any", 1)
    assert replace(planner, validation_images=5).gains([weak])[0] < 0


def test_a_network_with_batch_norm_is_not_fine_tuned_for_a_few_steps():
    planner, _ = planned(600, others=[Result(frozen(MOBILE, 128), 75, 500, 10)])
    few, many = (Option(Setup(MOBILE, 128, 128, 500, 500, samples), "any", 1) for samples in (300, 20_000))
    assert planner.gains([few])[0] < 0 < planner.gains([many])[0]


def test_the_history_teaches_what_training_adds():
    random = np.random.default_rng(0)
    tuned = Setup(SMALL, 126, 126, 500, 500, 3000)

    def forecast_gain(true_gain):
        studies = []
        for level in random.normal(1.5, 0.5, 40):
            results = [
                Result(frozen(), percent(level, 10), 5000, 10),
                Result(tuned, percent(level + true_gain, 10), 5000, 10),
            ]
            studies.append(Study(Traits(128, 1.5, 0), SCORES, results))
        means, _ = Forecaster.fit(studies).predict(studies[0]._replace(results=results[:1]), [frozen(), tuned])
        return means[1] - means[0]

    assert [forecast_gain(gain) for gain in (-0.3, 1)] == pytest.approx([-0.3, 1], abs=0.15)
    assert UNTAUGHT.slopes == pytest.approx([slope.mean for slope in SLOPES.values()])


def test_models_without_history_are_placed_by_their_promise():
    ranker = FusedRanker.fit(history_arrays(starter_history()))
    specs = resolve_models("xcit_nano_12_p16_224,cait_xxs24_224,beit_base_patch16_224.in22k_ft_in22k_in1k,coat_tiny")
    scores = model_scores(ranker, facts_of([*specs, *SPECS]), {})
    assert sorted(specs, key=lambda spec: scores[spec.identity]) == sorted(specs, key=lambda spec: prior(spec).mean)
    assert scores[BASE] > scores[SMALL] > scores[MOBILE]
