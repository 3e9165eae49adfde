from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metarank_core.finetune.evaluation import Evaluation
from metarank_core.jobs.train.prospects import Prospects
from metarank_core.jobs.train.search import Search, should_replace
from metarank_core.jobs.train.tuning import Timetable
from metarank_core.trials.trials import Candidate
from metarank_core.zoo.resolve import resolve_models


def effort_for(seconds, doubling=4, **changes):
    spec = resolve_models(["vit_small_patch14_dinov2.lvd142m"])[0].model_copy(update=changes)
    frozen = SimpleNamespace(spec=spec.seeing("whole", 128), value=70)
    prospects = Prospects(spec, frozen, pictures=500, headroom=15, doubling=doubling, misfit=0.5)

    def per_picture(spec):
        return 0.03 * (spec.preprocessing.size / 126) ** 2

    return prospects.best_option("whole", per_picture, lambda spec: seconds - 500 * per_picture(spec)).effort


def sizes_of(effort):
    return effort.training_size, effort.spec.preprocessing.size


def test_more_time_buys_more_pixels_and_then_fewer_shortcuts():
    short, longer, endless = (effort_for(seconds) for seconds in (60, 400, 10**5))
    assert sizes_of(short) == (84, 126)
    assert 84 < longer.training_size < longer.spec.preprocessing.size
    assert (sizes_of(endless), endless.frozen_share) == ((224, 224), 0)


def test_pixels_that_were_measured_to_harm_are_not_bought():
    assert sizes_of(effort_for(10**5, doubling=-1)) == (126, 126)


@pytest.mark.parametrize(("headroom", "doubling"), [(8, -1), (20, 4)])
def test_what_pixels_add_to_the_frozen_model_counts_only_where_its_features_will_stay(headroom, doubling):
    spec = resolve_models(["vit_small_patch14_dinov2.lvd142m"])[0]
    frozen = SimpleNamespace(spec=spec.seeing("whole", 112))
    prospects = Prospects(spec, frozen, pictures=500, headroom=headroom, doubling=4, misfit=0.5)
    prospects.note_gain(spec.seeing("whole", 224), -1)
    assert prospects.doubling == doubling


@pytest.mark.parametrize(
    ("side", "headroom", "is_first"), [(1000, 3, True), (1000, 20, False), (32, 3, False), (32, 0.5, True)]
)
def test_small_pictures_are_enlarged_first_only_where_fine_tuning_adds_nothing(side, headroom, is_first):
    search = Search(trials=None, favourites=None, clock=None, tested=0, side=side)
    assert search._pixels_come_first(SimpleNamespace(frozen=None, headroom=headroom), None) == is_first


def test_a_model_of_a_fixed_size_is_trained_at_that_size():
    assert sizes_of(effort_for(60, min_size=None)) == (224, 224)


@pytest.mark.parametrize(("pictures", "refitting"), [(400, 12), (1000, 0), (10**5, 0)])
def test_the_head_is_fitted_again_only_where_that_is_cheap(pictures, refitting):
    trials = SimpleNamespace(pictures=range(pictures), held_out=np.arange(pictures) % 10 == 0)
    timetable = Timetable.of(trials, 80, 0.03)
    assert timetable.refitting == refitting
    assert timetable.learning + timetable.refitting + timetable.validating == pytest.approx(80)
    assert timetable.learning > 60


def verdicts(pictures, wrong):
    logits = np.tile([1.0, 0.0], (pictures, 1))
    logits[list(wrong)] = [0, 1]
    return Evaluation.of(logits, np.zeros(pictures, dtype=int))


def candidate(images, wrong):
    """It is right on all of `images` but those in `wrong`."""
    images = list(images)
    rows = [row for row, image in enumerate(images) if image in wrong]
    return Candidate(None, None, verdicts(len(images), rows), images)


@given(st.sets(st.integers(0, 9)), st.sets(st.integers(0, 9)), st.permutations(range(10)))
def test_a_model_never_replaces_one_that_did_better_on_the_same_images(ours, theirs, order):
    is_replaced = should_replace(candidate(order, ours), candidate(range(10), theirs), "accuracy")
    assert is_replaced == (len(ours) < len(theirs))


def test_images_that_only_one_model_saw_are_no_evidence():
    frozen = candidate(range(10), wrong={0, 1})
    assert not should_replace(candidate(range(100), wrong={0, 1, 2}), frozen, "accuracy")
    assert not should_replace(candidate(range(10, 100), wrong=()), frozen, "accuracy")
    assert should_replace(candidate(range(100), wrong=range(10, 100)), frozen, "accuracy")


@pytest.mark.parametrize(("images", "is_replaced"), [(8, False), (50, True)])
def test_a_tie_goes_to_the_fine_tuned_model_only_on_enough_images(images, is_replaced):
    frozen = replace(candidate(range(images), wrong={0}), frozen=object())
    assert should_replace(candidate(range(images), wrong={1}), frozen, "accuracy") == is_replaced
    assert not should_replace(candidate(range(images), wrong={1, 2}), frozen, "accuracy")
