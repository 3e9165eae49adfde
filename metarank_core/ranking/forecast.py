"""What `train` should deliver within a budget: its planner, run on what a recommendation has measured."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from metarank_core.datasets.splitting import TEST_SHARE, VALIDATION_SHARE
from metarank_core.features.device import nominal_speed, working_device
from metarank_core.metadb.selectors import Fitted
from metarank_core.metrics.frozen import Measurement
from metarank_core.metrics.objectives import interval
from metarank_core.portfolio import FIRST_RECIPE, PORTFOLIO
from metarank_core.ranking.choices import recipes_for
from metarank_core.ranking.result import TrainedForecast
from metarank_core.ranking.scoring import Scorer
from metarank_core.selection.fused.forecast import RANGE_SCALES, SLOPES
from metarank_core.selection.planning.costs import Costs, Speed, ways_of
from metarank_core.selection.planning.forecast import Result, Setup, Study, Traits, percent
from metarank_core.selection.planning.planner import Planner
from metarank_core.selection.planning.scores import facts_of, model_scores
from metarank_core.settings import Settings
from metarank_core.zoo.spec import ModelSpec

# What `train` takes to start, and to decode an image.
STARTING_SECONDS = 6
DECODING_SECONDS = 0.001
# Of what held-out images score below training images, fine-tuning usually wins this share back, give or take as much.
RECOVERED_SHARE = 0.25


def trained_forecast(
    budget: float,
    specs: Sequence[ModelSpec],
    probes: Mapping[str, float],
    anchor: ModelSpec,
    measurement: Measurement,
    scorer: Scorer,
    fitted: Fitted,
    settings: Settings,
) -> TrainedForecast | None:
    """`specs` are in order of promise. Speeds are nominal, so that the same question has the same answer."""
    costs = _nominal_costs(specs, scorer, settings)
    seconds = budget - STARTING_SECONDS - 2 * DECODING_SECONDS * (costs.images + costs.test_images)
    first = costs.first_option(ways_of(specs, {FIRST_RECIPE: PORTFOLIO[FIRST_RECIPE]}, costs.images), seconds)
    if not first:
        return None
    costs.test_images = costs.affordable_test(first.setup.model, first.setup.size, seconds)
    costs.extracted[first.setup.model, first.setup.size] = first.setup.images

    summary = measurement.summary(settings.objective)
    left_out = measurement.left_out[settings.objective]
    size = anchor.seeing(scorer.view, scorer.side).preprocessing.size
    images = round(measurement.pictures / summary.class_share)
    measured = Result(
        Setup(anchor.identity, size, 0, images, images, 0), left_out.value, measurement.pictures, left_out.guess
    )
    scores = model_scores(fitted.selector.fused, facts_of(specs), probes)
    study = Study(Traits.of(scorer.side, measured, measurement.last_layer[settings.objective]), scores, [measured])
    planner = Planner(
        fitted.forecaster, study, measured._replace(setup=first.setup), round(VALIDATION_SHARE * costs.images)
    )
    ways = ways_of(specs, recipes_for(settings), costs.images)
    options = [first, *costs.options(ways, seconds - first.seconds, first.setup, first.setup.images)]
    gains = planner.gains(options)
    chosen = options[int(gains.argmax())].setup
    means, covariance = fitted.forecaster.predict(study, [first.setup, chosen])

    # Fewer classes are an easier task.
    skill = means[0] + gains.max() - SLOPES["classes unseen"].mean * math.log(summary.class_share)
    variance = covariance[1, 1]
    if measurement.held_out:
        figure = measurement.held_out[settings.objective]
        held_out = Result(measured.setup, figure.value, measurement.held_out_pictures, figure.guess)
        gap = held_out.skill - measured.skill
        skill += (1 - RECOVERED_SHARE * (gap < 0)) * gap
        variance += (RECOVERED_SHARE * gap) ** 2
    half = RANGE_SCALES * math.sqrt(variance)
    expected, low, high = (percent(each, summary.baseline) for each in (skill, skill - half, skill + half))
    if not measurement.beats_guessing:
        expected = low = summary.baseline
    # The test images add their own sampling error.
    least, most = interval("accuracy", expected, np.zeros(max(costs.test_images, 1), dtype=np.intp))
    low = max(expected - math.hypot(expected - low, expected - least), 0)
    high = min(expected + math.hypot(high - expected, most - expected), 100)
    model = next(spec.name for spec in specs if spec.identity == chosen.model)
    return TrainedForecast(
        budget=budget, expected=round(expected, 2), low=round(low, 2), high=round(high, 2), model=model
    )


def _nominal_costs(specs: Sequence[ModelSpec], scorer: Scorer, settings: Settings) -> Costs:
    rate = nominal_speed(working_device(settings.device))
    speeds = {spec.identity: Speed.nominal(spec, rate) for spec in specs}
    total = scorer.dataset.picture_count
    split = scorer.held_out_split
    test_images = len(scorer.dataset.splits[split]) if split else math.ceil(TEST_SHARE * total)
    images = total - test_images
    return Costs(speeds, DECODING_SECONDS, images, min(2 * len(scorer.class_sizes), images), test_images)
