import importlib
import subprocess
import sys

import numpy as np
import pytest

from metarank_core.errors import InputError
from metarank_core.metrics import (
    available_metrics,
    load_metric,
    register_metric,
    registry,
    score_features,
    score_parts,
    unregister_metric,
)
from tests.metrics.examples import clusters

PLAIN = '''
def width(statistics):
    """The number of columns."""
    return statistics.features.shape[1]
'''
DECORATED = """
from metarank_core.metrics import register_metric

@register_metric(name="source_classes", version=3, needs_logits=True)
def count(statistics):
    return statistics.logits.shape[1]
"""


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry._entry_points.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package named team_metrics on the path, as pip would."""

    def install(code, *entry_points):
        (tmp_path / "team_metrics.py").write_text(code)
        metadata = tmp_path / "team_metrics-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: team-metrics\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("\n".join(["[metarank.metrics]", *entry_points]))
        monkeypatch.syspath_prepend(tmp_path)
        registry._entry_points.cache_clear()

    yield install
    sys.modules.pop("team_metrics", None)


def rank(statistics):
    return len(statistics.decomposition.variances)


def test_built_in_metrics_describe_themselves():
    metrics = available_metrics()
    assert set(metrics) >= {
        *("logme", "sfda", "sa_sfda", "ncti", "etran", "gbc", "disco", "hscore", "hscore_shrinkage"),
        *("transrate", "parc", "leep", "nleep", "nce", "probe", "probe_accuracy", "knn"),
    }
    assert all(metric.summary and metric.source is None for metric in metrics.values())
    assert metrics["logme"].parts == ("logme",)
    assert metrics["etran"].parts == ("etran_lda", "etran_energy")


def test_a_registered_function_is_scored_until_it_is_unregistered():
    assert register_metric(rank) is rank
    features, labels, _ = clusters()
    assert score_features({"a": features, "b": features[:, :3]}, labels)["rank"].tolist() == [24, 3]
    unregister_metric("rank")
    assert "rank" not in score_parts(features, labels)
    with pytest.raises(InputError, match="No metric named 'logme' was registered"):
        unregister_metric("logme")


def test_a_function_without_a_module_works_here_but_not_on_workers():
    exec(DECORATED, {})
    assert score_parts(*clusters(), ["source_classes"]) == {"source_classes": 7}
    with pytest.raises(InputError, match="script or notebook"):
        load_metric(available_metrics()["source_classes"].source)


def test_a_metric_sees_rows_labels_and_logits_aligned():
    def aligned(statistics):
        same_rows = np.array_equal(statistics.features, statistics.logits)
        return same_rows and not statistics.classes.variances(statistics.features)[:, 0].any()

    register_metric(aligned, needs_logits=True)
    features, labels, _ = clusters()
    features[:, 0] = labels
    assert score_parts(features, labels, features, ["aligned"]) == {"aligned": 1}


@pytest.mark.parametrize("name", ["logme", "ncti_a", "rank", "width"])
def test_a_name_cannot_be_taken_twice(name, install):
    install(PLAIN, "width = team_metrics:width")
    register_metric(rank)
    before = available_metrics()
    with pytest.raises(InputError, match="already taken"):
        register_metric(lambda statistics: 0.0, name=name)
    assert available_metrics() == before


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda statistics: 0.0, {}, "cannot name a metric"),
        (rank, {"name": "../x"}, "cannot name a metric"),
        (rank, {"version": "2"}, "whole number"),
        ("rank", {}, "must be a function"),
    ],
)
def test_a_bad_registration_is_refused(function, options, message):
    with pytest.raises(InputError, match=message):
        register_metric(function, **options)


@pytest.mark.parametrize("result", [None, np.nan, np.inf])
def test_a_metric_without_a_finite_result_is_absent(result):
    register_metric(lambda statistics: result, name="odd")
    assert score_parts(*clusters(), ["odd"]) == {}


@pytest.mark.parametrize("result", ["high", (1, 2), np.ones(3)])
def test_a_result_that_is_not_a_number_is_refused(result):
    register_metric(lambda statistics: result, name="odd")
    with pytest.raises(InputError, match="odd must return one number"):
        score_parts(*clusters(), ["odd"])


def test_a_metric_cannot_spoil_the_shared_arrays_and_its_error_names_it():
    register_metric(lambda statistics: statistics.decomposition.scores.fill(0), name="careless")
    with pytest.raises(ValueError, match=r"(?s)read-only.*metric careless"):
        score_parts(*clusters())


def test_entry_points_come_between_built_in_and_registered_metrics(install):
    install(PLAIN, "columns = team_metrics:width")
    register_metric(rank)
    *_, installed, registered = available_metrics().values()
    assert (installed.name, installed.summary) == ("columns", "The number of columns.")
    assert registered.name == "rank"
    assert load_metric(installed.source) == installed
    assert score_parts(*clusters(), ["columns"]) == {"columns": 24}


@pytest.mark.parametrize("imported_first", [False, True])
def test_a_decorated_entry_point_keeps_its_options_and_counts_once(install, imported_first):
    install(DECORATED, "source_classes = team_metrics:count")
    if imported_first:
        importlib.import_module("team_metrics")
    (metric,) = [metric for metric in available_metrics().values() if metric.source]
    assert (metric.name, metric.version, metric.needs_logits) == ("source_classes", 3, True)


@pytest.mark.parametrize(
    ("entry_point", "message"),
    [("gone = team_metrics:gone", "gone .* cannot be loaded"), ("gbc = team_metrics:width", "already taken")],
)
def test_a_faulty_entry_point_is_named_and_spares_built_in_metrics(install, entry_point, message):
    install(PLAIN, entry_point)
    with pytest.raises(InputError, match=message):
        available_metrics()
    assert "logme" in score_parts(*clusters(), ["logme"])


def test_another_process_loads_a_metric_from_its_source(install, tmp_path):
    install(DECORATED)
    importlib.import_module("team_metrics")
    script = """
import sys
import numpy as np
from metarank_core.metrics import load_metric, score_parts
metric = load_metric(sys.argv[1])
print(metric.version, score_parts(np.eye(4), "aabb", np.ones((4, 9)), [metric.name]))
"""
    command = [sys.executable, "-c", script, available_metrics()["source_classes"].source]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).strip() == "3 {'source_classes': 9.0}"


def test_a_plain_function_is_loaded_under_the_options_given_and_only_once(install):
    install(PLAIN)
    metric = load_metric("team_metrics:width", name="columns", version=2)
    assert (metric.name, metric.version) == ("columns", 2)
    assert load_metric("team_metrics:width", name="columns", version=2) is available_metrics()["columns"] is metric


def test_a_worker_with_another_version_says_so(install):
    install(DECORATED)
    with pytest.raises(InputError, match="Version 4 must be installed on the workers"):
        load_metric("team_metrics:count", name="source_classes", version=4)


@pytest.mark.parametrize("source", ["__main__:mine", "absent_package:mine", "math:mine", "math:f.<locals>.g", ""])
def test_a_source_that_cannot_be_loaded_must_be_installed(source):
    with pytest.raises(InputError, match="must be installed on the workers"):
        load_metric(source)
