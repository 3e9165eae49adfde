"""Which of two trained models is kept, and how two are blended."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metrics.stacking import stacking_weights
from metarank_core.trial import Trial
from metarank_core.trials.blending import blended
from metarank_core.trials.candidate import Candidate
from metarank_core.zoo.resolve import default_zoo

SPEC = default_zoo()["resnet18.a1_in1k"]


def candidate(images, logits, labels):
    trial = Trial(model="any", kind="finetuned", size=224)
    return Candidate(SPEC, trial, list(images), Evaluation.of(logits, labels), save=None, logits=logits)


def wrong_on(wrong, images):
    logits = np.array([[0.0, 1] if image in wrong else [1, 0] for image in images])
    return candidate(images, logits, np.zeros(len(images), dtype=int))


@given(st.sets(st.integers(0, 9)), st.sets(st.integers(0, 9)), st.permutations(range(10)))
def test_a_model_never_replaces_one_that_did_better_on_the_same_images(ours, theirs, order):
    if len(ours) != len(theirs):
        assert wrong_on(ours, order).replaces(wrong_on(theirs, range(10)), "accuracy") == (len(ours) < len(theirs))


def test_images_that_only_one_model_saw_are_no_evidence():
    saved = wrong_on({0, 1}, range(10))
    assert not wrong_on({0, 1, 2}, range(100)).replaces(saved, "accuracy")
    assert not wrong_on((), range(10, 100)).replaces(saved, "accuracy")
    assert wrong_on(range(10, 100), range(100)).replaces(saved, "accuracy")


def noisy_logits(labels, skill, seed):
    """Calibrated: the true class is ahead by the square of `skill`, and the noise has that deviation."""
    return skill**2 * np.eye(4)[labels] + np.random.default_rng(seed).normal(0, skill, (len(labels), 4))


def test_stacking_calibrates_a_model_and_ignores_noise():
    labels = np.arange(2000) % 4
    noise = np.random.default_rng(0).normal(size=(2000, 4))
    weights = stacking_weights([3 * noisy_logits(labels, 1.5, 1), noise], labels, "accuracy", expected=(0.5, 0.5))
    assert weights == pytest.approx([1 / 3, 0], abs=0.06)


def test_a_blend_beats_models_whose_errors_differ_but_not_a_copy():
    labels = np.arange(400) % 4
    first, second = (candidate(range(400), noisy_logits(labels, 1.5, seed), labels) for seed in (1, 2))
    data = SimpleNamespace(objective="accuracy")
    blend = blended(first, second, data)
    assert blend.replaces(first, "accuracy") and blend.replaces(second, "accuracy")
    assert blended(first, first, data).trial.validation == first.evaluation.value("accuracy")
