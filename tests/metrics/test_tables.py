import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from metarank_core.errors import InputError
from metarank_core.metrics import available_metrics, combine, score_features, score_parts
from tests.metrics.examples import clusters

FEATURES, LABELS, LOGITS = clusters()


def test_a_row_per_model_and_a_column_per_metric():
    table = score_features({"headless": FEATURES[:, :5], "full": FEATURES}, LABELS, {"full": LOGITS})
    assert list(table.index) == ["headless", "full"]
    assert list(table.columns) == list(available_metrics())
    assert list(table.columns[table.loc["headless"].isna()]) == ["leep", "nce"]
    assert table.loc["full", "leep"] == score_parts(FEATURES, LABELS, LOGITS)["leep"]


def test_columns_are_those_asked_for_even_if_no_model_has_them():
    assert list(score_features({"a": FEATURES}, LABELS, metrics=["nce", "etran"])) == ["nce", "etran"]
    assert score_features({"a": FEATURES}, LABELS, metrics="leep")["leep"].isna().all()


def test_tables_and_iterators_are_inputs_too():
    expected = score_features({"a": FEATURES, "b": -FEATURES}, LABELS)
    frames = {"a": pd.DataFrame(FEATURES), "b": pd.DataFrame(-FEATURES).astype("Float64")}
    pd.testing.assert_frame_equal(score_features(frames, pd.Series(LABELS, dtype="category")), expected)
    pd.testing.assert_frame_equal(score_features(frames, map(str, LABELS)), expected)


def test_a_class_with_a_single_row_is_named():
    with pytest.warns(UserWarning, match="single row.*'lynx'"):
        score_features({"a": FEATURES}, [*LABELS[:-1], "lynx"], metrics=["gbc"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"features": FEATURES}, "dictionary from model name"),
        ({"features": {}}, "one model or more"),
        ({"features": {"a": FEATURES, "b": FEATURES[1:]}}, "b: The features have 59 rows.*60 labels"),
        ({"features": {"a": FEATURES[:, 0]}}, r"shape \(60,\)"),
        ({"features": {"a": FEATURES[:, :0]}}, r"shape \(60, 0\)"),
        ({"features": {"a": FEATURES.reshape(60, 4, 6)}}, "pool or flatten"),
        ({"features": {"a": FEATURES.astype(str)}}, "real numbers"),
        ({"features": {"a": 1j * FEATURES}}, "real numbers"),
        ({"features": {"a": [[1, 2], [3]]}}, "not a dense array"),
        ({"features": {"a": 1e200 * FEATURES}}, "Scale them down"),
        ({"logits": LOGITS}, "logits as a dictionary"),
        ({"logits": {"z": LOGITS}}, "no features for 'z'"),
        ({"logits": {"a": np.nan * LOGITS}}, "a: The logits are not finite"),
        ({"labels": np.eye(4)[LABELS]}, "one hashable value per row"),
        ({"labels": np.where(LABELS == 0, np.nan, LABELS)}, "missing"),
        ({"labels": [pd.NA, *LABELS[1:]]}, "missing"),
        ({"labels": range(60)}, "two or more rows each"),
        ({"labels": []}, "at least two classes"),
        ({"metrics": ["LogMe"]}, "Did you mean logme"),
        ({"metrics": ["h_score"]}, "Did you mean hscore"),
        ({"metrics": ["???"]}, "Choose from .*transrate"),
    ],
)
def test_bad_input_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        score_features(**{"features": {"a": FEATURES}, "labels": LABELS} | arguments)


def test_parts_are_scaled_across_models_and_weighted():
    parts = pd.DataFrame(
        {
            "ncti_a": [10, 20, 30],
            "ncti_b": [0.9, 0.5, 0.7],
            "ncti_c": [1, 5, 2],
            "etran_lda": [0.2, 0.4, 1.0],
            "etran_energy": [7, 5, 6],
            "imported": [3.0, np.nan, -1.0],
        },
        index=pd.Index(["x", "y", "z"], name="model"),
    )
    before = parts.copy()
    expected = parts[["imported"]].assign(etran=[0.15, 0.2125, 0.925], ncti=[1, -0.5, 1.25])
    pd.testing.assert_frame_equal(combine(parts), expected)
    pd.testing.assert_frame_equal(parts, before)


@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_a_model_that_lacks_a_part_lacks_the_metric_and_sets_no_scale(dtype):
    parts = pd.DataFrame({"etran_lda": [0, 1, 9], "etran_energy": [0, 1, None]}, dtype=dtype)
    np.testing.assert_allclose(combine(parts)["etran"], [0, 1, np.nan])


def test_parts_that_differ_only_by_rounding_tie():
    parts = pd.DataFrame({"etran_lda": [1.0, 1 - 1e-13], "etran_energy": [0.0, 0.0]})
    assert combine(parts)["etran"].tolist() == [0, 0]
    assert combine(parts[:1])["etran"].tolist() == [0]
    assert combine(parts[:0])["etran"].empty


def test_other_columns_pass_through():
    others = pd.DataFrame({"ncti_a": [1.0, 2.0], "etran": [0.3, 0.1], "note": ["p", "q"]})
    pd.testing.assert_frame_equal(combine(others), others)
    pd.testing.assert_frame_equal(combine(others.assign(etran_lda=np.nan, etran_energy=1.0)), others)


def test_scoring_one_model_imports_no_library_but_numpy():
    script = """
import sys
import numpy as np
from metarank_core.metrics import score_parts
assert score_parts(np.eye(8), [0, 1] * 4, np.eye(8))
print(sorted({"pandas", "scipy", "sklearn", "torch"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
