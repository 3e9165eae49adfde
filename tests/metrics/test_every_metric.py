"""The checks that every built-in metric must pass. A new metric is covered without being listed."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from metarank_core.errors import InputError
from metarank_core.metrics import rows, score_features, score_parts
from metarank_core.metrics.registry import builtin_metrics
from tests.metrics.examples import clusters

METRICS = builtin_metrics()
PROBES = ("probe", "probe_accuracy", "knn")
each_metric = pytest.mark.parametrize("name", METRICS)
each_shape = pytest.mark.parametrize("width", [24, 150], ids=["tall", "wide"])


@each_metric
@each_shape
def test_alone_it_gives_its_parts_as_it_does_among_the_others(name, width):
    inputs = clusters(width=width)
    together = score_parts(*inputs)
    assert score_parts(*inputs, [name]) == {part: together[part] for part in METRICS[name].parts}


@each_metric
@each_shape
@pytest.mark.parametrize("limit", [rows.SAMPLE_LIMIT, 30], ids=["whole", "sampled"])
def test_row_order_and_class_names_do_not_matter(name, width, limit, monkeypatch):
    monkeypatch.setattr(rows, "SAMPLE_LIMIT", limit)
    features, labels, logits = clusters(width=width, separation=0.3)
    order = np.random.default_rng(1).permutation(len(labels))
    renamed = [["zebra", -4, None, (1, "b")][label] for label in labels[order]]
    shuffled = score_parts(features[order], renamed, logits[order], [name])
    assert shuffled == score_parts(features, labels, logits, [name])


@each_metric
def test_inputs_may_be_read_only_and_are_left_unchanged(name):
    writable, frozen = clusters(), clusters()
    for array in frozen:
        array.flags.writeable = False
    assert score_parts(*writable, [name]) == score_parts(*frozen, [name])
    assert all(array.flags.writeable for array in writable)
    assert all(map(np.array_equal, writable, frozen, strict=True))


@each_metric
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8, bool])
def test_it_works_in_float64_whatever_the_type_and_layout(name, dtype):
    features, labels, logits = clusters()
    narrow = np.asfortranarray(features.astype(dtype))
    assert score_parts(narrow, labels, logits, [name]) == score_parts(narrow.tolist(), labels, logits, [name])


@each_metric
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_features_that_are_not_finite_are_refused(name, value):
    features, labels, logits = clusters()
    features[7, 3] = value
    with pytest.raises(InputError, match=r"not finite.*row 7"):
        score_parts(features, labels, logits, [name])


@each_metric
def test_one_class_is_refused(name):
    with pytest.raises(InputError, match="at least two classes"):
        score_parts(*clusters(sizes=[12]), [name])


@each_metric
def test_a_class_with_a_single_row_is_left_out(name):
    inputs = clusters(sizes=(5, 5, 1))
    assert score_parts(*inputs, [name]) == score_parts(*(array[:10] for array in inputs), [name])


@each_metric
def test_without_logits_it_is_absent_only_if_it_needs_them(name):
    features, labels, _ = clusters()
    expected = () if METRICS[name].needs_logits else METRICS[name].parts
    assert tuple(score_parts(features, labels, None, [name])) == expected


def zoo_scores(name, **models):
    labels = next(iter(models.values()))[1]
    features = {model: inputs[0] for model, inputs in models.items()}
    logits = {model: inputs[2] for model, inputs in models.items()}
    return score_features(features, labels, logits, [name])[name]


@each_metric
def test_separated_classes_beat_overlapping_ones(name):
    scores = zoo_scores(name, apart=clusters(separation=1.5), mixed=clusters(separation=0.1))
    assert scores["apart"] > scores["mixed"]


# As published and as the oracle has them, ETran and TransRate reward width and scale, not only separation.
@pytest.mark.parametrize("name", [name for name in METRICS if name not in ("etran", "transrate")])
@pytest.mark.parametrize("noise_width", [200, 2048])
def test_narrow_signal_beats_wide_noise(name, noise_width):
    signal, noise = clusters([25] * 4, 16, separation=0.6), clusters([25] * 4, noise_width, separation=0)
    scores = zoo_scores(name, signal=signal, noise=noise)
    assert scores["signal"] > scores["noise"]


def degenerate_features():
    features, labels, _ = clusters()
    return {
        "zeros": np.zeros_like(features),
        "constant": np.full_like(features, 0.1),
        "one column": features[:, :1],
        "one point per class": np.eye(4)[labels],
        "one clean column": np.column_stack([100.0 * labels, features]),
        "repeated columns": np.tile(features[:, :2], 50),
        "huge": 1e30 * features,
        "huge and wide": 1e30 * clusters(width=150)[0],
        "minute": 1e-30 * features,
        "far from the origin": features + 1e9,
    }


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("kind", degenerate_features())
def test_degenerate_features_get_a_score_from_every_published_metric(kind):
    _, labels, logits = clusters()
    parts = score_parts(degenerate_features()[kind], labels, 1e4 * logits)
    assert parts.keys() >= {part for name in METRICS.keys() - PROBES for part in METRICS[name].parts}


@st.composite
def small_problems(draw):
    sizes = draw(st.lists(st.integers(2, 5), min_size=2, max_size=4))
    shape = (sum(sizes), draw(st.integers(1, 24)))
    # Few distinct values make for copies, ties and low rank.
    features = draw(arrays(np.int8, shape, elements=st.integers(-2, 2)))
    scale = draw(st.sampled_from([1e-3, 1.0, 1e3]))
    return scale * features, np.repeat(np.arange(len(sizes)), sizes), draw(st.permutations(range(shape[0])))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(small_problems())
def test_any_small_problem_gets_scores_in_range_whatever_the_order(problem):
    features, labels, order = problem
    parts = score_parts(features, labels, features)
    assert parts.keys() >= {part for name in METRICS.keys() - PROBES for part in METRICS[name].parts}
    for part in parts.keys() & {*PROBES, "sfda", "sa_sfda", "disco", "nleep", "etran_lda", "ncti_b"}:
        assert 0 <= parts[part] <= 1 + 1e-12
    assert abs(parts["parc"]) <= 100 + 1e-9
    assert score_parts(features[order], -labels[order], features[order]) == pytest.approx(parts)
