import itertools

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import log_softmax

from metarank_core.metrics import score_parts
from metarank_core.metrics.classifier import RIDGE, SHARPNESS_PRIOR
from tests.metrics.examples import clusters

PROBES = ["probe", "probe_accuracy", "knn"]


def probes(features, labels):
    return score_parts(features, labels, metrics=PROBES)


def unit_rows(rows, mean):
    return (rows - mean) / np.linalg.norm(rows - mean, axis=1, keepdims=True)


def ridge_prediction(training, targets, queries):
    def kernel(rows):
        return np.exp(-0.5 * cdist(rows, training, "sqeuclidean"))

    return kernel(queries) @ np.linalg.solve(kernel(training) + RIDGE * np.eye(len(training)), targets)


def literal_verdict(scores, labels):
    def log_probabilities(sharpness):
        return log_softmax(sharpness * scores, axis=1)[np.arange(len(labels)), labels]

    best = minimize_scalar(
        lambda sharpness: (sharpness / SHARPNESS_PRIOR) ** 2 / 2 - log_probabilities(sharpness).sum(),
        bounds=(0, 500),
        options={"xatol": 1e-8},
    )
    return {
        "probe": np.exp(log_probabilities(best.x)).mean(),
        "probe_accuracy": np.mean(scores.argmax(axis=1) == labels),
    }


@pytest.mark.parametrize(("sizes", "width"), [((4, 4, 4), 6), ((7, 2, 4, 3), 40), ((9, 5), 3)])
def test_probes_match_a_literal_leave_one_out(sizes, width):
    features, labels, _ = clusters(sizes, width, separation=0.5)
    rows, indicators = unit_rows(features, features.mean(axis=0)), np.eye(len(sizes))[labels]
    scores, hits = [], []
    for row, label in enumerate(labels):
        fold = np.delete(indicators, row, axis=0)
        targets = (fold - fold.mean(axis=0)) / fold.std(axis=0)
        prediction = ridge_prediction(np.delete(rows, row, axis=0), targets, rows[[row]])[0]
        scores.append(indicators.mean(axis=0) + indicators.std(axis=0) * prediction)

        rivals = [np.flatnonzero(labels == other) for other in range(len(sizes)) if other != label]
        distances = cdist(rows[[row]], rows)[0]
        kept = [np.delete(np.arange(len(rows)), [row, *dropped]) for dropped in itertools.product(*rivals)]
        hits.append(np.mean([labels[rest[distances[rest].argmin()]] == label for rest in kept]))
    expected = literal_verdict(np.array(scores), labels) | {"knn": np.mean(hits)}
    assert probes(features, labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("sizes", [[2] * 2, [2] * 16, [4] * 4, [4] * 16], ids=str)
def test_noise_scores_chance_however_few_rows_a_class_has(sizes):
    draws = [probes(*clusters(sizes, 100, separation=0, seed=seed)[:2]) for seed in range(150)]
    for name in ("probe_accuracy", "knn"):
        values = [draw[name] for draw in draws]
        assert abs(np.mean(values) - 1 / len(sizes)) < 3 * np.std(values) / np.sqrt(len(values))


def test_probe_still_tells_apart_models_that_make_no_mistake():
    good, better = (probes(*clusters([8] * 8, 64, separation)[:2]) for separation in (1.2, 3))
    assert good["probe_accuracy"] == better["probe_accuracy"] == 1
    assert good["probe"] < better["probe"] < 1


def test_shift_scale_and_rotation_do_not_matter():
    features, labels, _ = clusters(separation=0.4)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 24))).Q
    assert probes(50 * features @ rotation + 3, labels) == pytest.approx(probes(features, labels))


def test_copied_rows_change_nothing():
    features, labels, _ = clusters(separation=0.2)
    copied = np.repeat(np.arange(len(labels)), 1 + np.arange(len(labels)) % 3)
    assert probes(features[copied], labels[copied]) == pytest.approx(probes(features, labels))


def test_a_class_of_copies_counts_as_a_single_row():
    features, labels, _ = clusters((6, 6, 4), separation=0.4)
    features[12:] = features[12]
    assert probes(features, labels) == pytest.approx(probes(features[:12], labels[:12]))
    assert probes(features[6:], labels[6:]) == {}
