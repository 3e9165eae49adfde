import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.kernel_ridge import KernelRidge

from metarank_core.metrics import classifier, score_parts
from metarank_core.metrics.classifier import fit_classifier, views_of
from metarank_core.metrics.objectives import interval, objective_value

LABELS = np.tile(np.arange(3), 30)


def test_left_out_scores_are_those_of_refitting_without_each_group():
    random = np.random.default_rng(0)
    rows, groups = random.normal(size=(90, 8)), random.integers(0, 50, 90)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    kernel, indicators, expected = np.exp(rows @ rows.T - 1), np.eye(3)[LABELS], np.empty((90, 3))
    for group in set(groups):
        out, kept = groups == group, groups != group
        standardised = (indicators[kept] - indicators[kept].mean(0)) / indicators[kept].std(0)
        ridge = KernelRidge(alpha=classifier.RIDGE, kernel="precomputed").fit(kernel[np.ix_(kept, kept)], standardised)
        expected[out] = ridge.predict(kernel[np.ix_(out, kept)]) * indicators.std(0)
    found = classifier.left_out_scores(classifier.ridge_inverse(rows @ rows.T), LABELS, groups)
    np.testing.assert_allclose(found, expected, atol=1e-9)


def network_outputs(seed):
    """The class shows only in which quarter of the second depth is bright."""
    random = np.random.default_rng(seed)
    depths = [random.normal(size=(90, 4, 6)) for _ in range(3)]
    depths[1][np.arange(90), LABELS] += 3
    return random.normal(size=(90, 20)), depths


def test_the_depth_that_holds_the_class_is_found_and_carries_over_to_new_rows():
    fitted, left_out = fit_classifier(views_of(*network_outputs(0)), LABELS)
    assert fitted.views == (0, 4)
    for logits in (left_out, fitted.logits(views_of(*network_outputs(1)))):
        assert np.mean(logits.argmax(axis=1) == LABELS) > 0.95
    features, depths = network_outputs(0)
    deep, shallow = (score_parts(features, LABELS, metrics=["depth_probe"], depths=each) for each in (depths, ()))
    assert shallow["depth_probe"] < 0.05 < 0.8 < deep["depth_probe"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1, max_size=40))
def test_objectives_are_scikit_learns_with_rows_weighted_back_to_their_classes(pairs):
    labels, predictions = np.array(pairs).T
    sizes = np.array([50.0, 10, 3, 200, 7])
    weighted = {"sample_weight": sizes[labels] / np.bincount(labels)[labels]}
    for objective, expected in {
        "accuracy": metrics.accuracy_score(labels, predictions, **weighted),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predictions, **weighted),
        "macro_f1": metrics.f1_score(labels, predictions, average="macro", **weighted),
    }.items():
        assert objective_value(objective, labels, predictions, sizes) == pytest.approx(100 * expected)


def test_an_interval_is_wilsons_and_counts_a_group_once():
    from scipy.stats import binomtest

    for count, groups in ((90, None), (30, np.arange(90) // 3)):
        wilson = binomtest(round(0.8 * count), count).proportion_ci(0.9, "wilson")
        assert interval("accuracy", 80, LABELS, groups=groups) == pytest.approx(100 * np.array(wilson), abs=0.01)


def blobs(rows, classes, width=12, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(rows) % classes
    return random.normal(size=(classes, width))[labels] + random.normal(size=(rows, width)), labels


def test_with_every_row_as_an_anchor_the_low_rank_inverse_is_the_exact_one():
    features, labels = blobs(90, 3, width=200)
    rows = (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32)
    exact, low_rank = classifier.ridge_inverse(rows @ rows.T), classifier.LowRankInverse.of(rows, rows)
    for groups in (None, np.arange(90) // 4):
        expected = classifier.left_out_scores(exact, labels, groups)
        np.testing.assert_allclose(classifier.left_out_scores(low_rank, labels, groups), expected, atol=2e-3)
    np.testing.assert_allclose(low_rank.weights(np.eye(3)[labels]), exact @ np.eye(3)[labels], atol=5e-3)


def test_rows_beyond_the_anchors_are_learnt_from_and_copies_do_no_harm(monkeypatch):
    features, labels = blobs(3000, 30)
    features[30:60] = features[:30]

    def accuracy(rows):
        fitted, left_out = classifier.fit_classifier([features[:rows]], labels[:rows])
        return [
            np.mean(logits.argmax(1) == truth)
            for logits, truth in ((fitted.logits([features[2000:]]), labels[2000:]), (left_out, labels[:rows]))
        ]

    exact, few = accuracy(2000)[0], accuracy(150)[0]
    monkeypatch.setattr(classifier, "MAX_ANCHORS", 150)
    held_out, left_out = accuracy(2000)
    assert held_out > max(few + 0.02, exact - 0.02) and abs(left_out - held_out) < 0.04


def test_depths_are_chosen_on_all_classes_when_the_rows_are_sorted_by_class():
    features, labels = blobs(1024, 2)
    order = np.argsort(labels, kind="stable")
    noise = np.random.default_rng(1).normal(size=features.shape)
    assert classifier.fit_classifier([noise, features[order]], labels[order])[0].views == (0, 1)
