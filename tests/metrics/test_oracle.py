"""Scores against the authors' code, or against that code with one stated repair."""

import csv
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from metarank_core.metrics import score_parts

HERE = Path(__file__).parent
# Where the oracle has several rows for a part, the last of these is our behaviour.
VARIANTS = ("", "exact", "sound", "spread")


def expectations():
    with (HERE / "oracle.csv").open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: VARIANTS.index(row["metric"].partition(":")[2]))
    return {(row["case"], row["metric"].partition(":")[0]): row for row in rows}


@cache
def scores(case):
    with np.load(HERE / "oracle.npz") as arrays:
        return score_parts(*(arrays[f"{case}_{name}"] for name in ("features", "labels", "logits")))


@pytest.mark.parametrize(("case", "part"), expectations())
def test_score_matches_the_oracle(case, part):
    row = expectations()[case, part]
    tolerance = float(re.match(r"rtol=([^;]+)", row["remark"])[1])
    assert scores(case)[part] == pytest.approx(float(row["score"]), rel=tolerance)
