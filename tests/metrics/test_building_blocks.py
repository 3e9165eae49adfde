"""The fast forms of shared steps against plain ones."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr
from sklearn.mixture import GaussianMixture

from metarank_core.metrics import Statistics, mixture, score_parts, statistics
from metarank_core.metrics.decomposition import decompose
from metarank_core.metrics.rows import SAMPLE_LIMIT, stratified_sample
from metarank_core.samples import SAMPLE_SIZES
from tests.metrics.examples import clusters


@pytest.mark.parametrize("shape", [(5000, 6), (20, 1100), (12, 12)])
def test_decomposition_matches_an_svd(shape):
    features = np.random.default_rng(0).normal(2, 1, size=shape)
    centred = features - features.mean(axis=0)
    rank = min(shape[0] - 1, shape[1])
    _, singular, axes = np.linalg.svd(centred, full_matrices=False)
    axes = np.column_stack([axis * np.sign(axis[np.abs(axis).argmax()]) for axis in axes[:rank]])
    result = decompose(features)
    np.testing.assert_allclose(result.variances, singular[:rank] ** 2 / shape[0])
    np.testing.assert_allclose(result.axes, axes, atol=1e-8)
    np.testing.assert_allclose(result.scores, centred @ axes, atol=1e-8)


@pytest.mark.parametrize(("metrics", "expected"), [(None, 1), (["probe", "knn", "leep", "nce"], 0)])
def test_features_are_decomposed_once_and_only_if_needed(metrics, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(statistics, "decompose", lambda rows: calls.append(1) or decompose(rows))
    score_parts(*clusters(), metrics)
    assert len(calls) == expected


@pytest.mark.parametrize(("width", "components"), [(2, 4), (8, 12), (30, 12)])
def test_mixture_matches_scikit_learn_from_the_same_start(width, components):
    rows = clusters([30] * 4, width)[0]
    assignment = mixture._k_means(rows, components)
    groups = [rows[assignment == cluster] for cluster in np.unique(assignment)]
    reference = GaussianMixture(
        len(groups),
        weights_init=[len(group) / len(rows) for group in groups],
        means_init=[group.mean(axis=0) for group in groups],
        precisions_init=[
            np.linalg.pinv(np.cov(group.T, ddof=0) + 1e-6 * np.eye(width), hermitian=True) for group in groups
        ],
        random_state=0,
    ).fit(rows)
    responsibilities = mixture.mixture_responsibilities(rows, components)
    # The two stop on the same rule, but scikit-learn then takes one more step.
    assert np.abs(responsibilities - reference.predict_proba(rows)).sum(axis=1).mean() < 0.03


def test_parc_is_spearmans_correlation_when_pairs_tie():
    features, labels, _ = clusters()
    features, labels = np.vstack([features, features[::2]]), np.concatenate([labels, labels[::2]])
    shared = Statistics(features, labels)
    rows = shared.components(32) / shared.components(32).std(axis=0)
    expected = spearmanr(pdist(rows, "correlation").round(10), pdist(shared.labels[:, None]) > 0).statistic
    assert score_parts(features, labels, metrics=["parc"])["parc"] == pytest.approx(100 * expected, rel=1e-5)


def sampled_sizes(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    sample = stratified_sample(labels)
    assert len(set(sample)) == len(sample) <= SAMPLE_LIMIT
    return np.bincount(labels[sample]).tolist()


def test_stored_sample_sizes_are_never_sampled_again():
    assert sampled_sizes([max(SAMPLE_SIZES) - 9, 9]) == [max(SAMPLE_SIZES) - 9, 9]


def test_a_sample_keeps_proportions_and_two_rows_of_rare_classes():
    large, medium, rare = sampled_sizes([30_000, 10_000, 3])
    assert large / medium == pytest.approx(3, rel=0.01)
    assert large + medium > 0.99 * SAMPLE_LIMIT
    assert rare == 2


def test_a_sample_of_very_many_classes_keeps_pairs_of_some():
    assert sampled_sizes([3] * SAMPLE_LIMIT) == [2] * (SAMPLE_LIMIT // 2)


def test_sampled_scores_stay_near_those_of_all_rows(monkeypatch):
    features, labels, _ = clusters([250] * 4, separation=0.5)
    names = ["probe", "probe_accuracy", "knn", "parc"]
    whole = score_parts(features, labels, metrics=names)
    monkeypatch.setattr("metarank_core.metrics.rows.SAMPLE_LIMIT", 500)
    sampled = score_parts(features, labels, metrics=names)
    assert sampled != whole
    assert sampled == pytest.approx(whole, rel=0.1)


def test_all_metrics_fit_in_five_times_the_features():
    features, labels, logits = clusters([32] * 20, 2048, separation=0.2)
    score_parts(*clusters())
    tracemalloc.start()
    try:
        score_parts(features, labels, logits)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= 5 * features.nbytes
