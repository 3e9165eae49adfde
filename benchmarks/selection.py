"""Time a whole fit against the Gram product and Cholesky factorisation that the paper's method needs.

    python -m benchmarks.selection [--datasets 500 --metrics 16 --models 150 --sizes 1]

The baseline is the plain one, in double precision. The product multiplies its signs in single precision, so
the same baseline in that precision is timed too. Times are CPU seconds on one core.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor
from threadpoolctl import threadpool_limits

from metarank_core.metadb.history import starter_history
from metarank_core.samples import FIRST_SAMPLE, SAMPLE_SIZES
from metarank_core.selection.history import History, Target
from metarank_core.selection.history_arrays import candidates_of, history_arrays
from metarank_core.selection.selector import Selector

META_FEATURES = 13


def timed[Result](work: Callable[[], Result]) -> tuple[Result, float]:
    start = time.process_time()
    return work(), time.process_time() - start


def synthetic_history(datasets: int, metrics: int, models: int, sizes: int) -> History:
    random = np.random.default_rng(0)
    keys, names, metric_names = (
        pd.Index([f"{kind}{index}" for index in range(count)])
        for kind, count in (("dataset", datasets), ("model", models), ("metric", metrics))
    )
    logits = random.normal(1, 1, (datasets, 1)) + random.normal(0, 0.4, models)
    logits += random.normal(0, 0.2, logits.shape)
    samples = sorted(SAMPLE_SIZES, key=lambda size: size != FIRST_SAMPLE)[:sizes]
    scores = logits[:, :, None] + random.normal(size=(sizes, datasets, models, metrics))
    pairs = pd.MultiIndex.from_product([keys, names], names=["dataset", "model"])
    cells = pd.MultiIndex.from_product(
        [samples, keys, names, metric_names], names=["sample", "dataset", "model", "metric"]
    )
    return History(
        datasets=pd.DataFrame({"name": keys, "family": keys, "origin": "own"}, index=keys),
        meta_features=pd.DataFrame(random.random((datasets, META_FEATURES)), keys).add_prefix("feature"),
        accuracies=pairs.to_frame(index=False).assign(
            recipe="default", accuracy=100 / (1 + np.exp(-logits.ravel())), weight=1.0, seconds=np.nan
        ),
        scores=cells.to_frame(index=False).assign(score=scores.ravel()),
        models=pd.DataFrame(index=names, columns=["architecture", "family", "pretraining", "parameters"]),
    )


def baseline_seconds(rows: int, models: int, precision: type[np.floating]) -> float:
    signs = np.random.default_rng(0).choice(np.array([-1, 1], precision), (rows, models * (models - 1) // 2))
    gram, product = timed(lambda: signs @ signs.T)
    gram = gram.astype(np.float64, copy=False)
    gram[np.diag_indices(rows)] += 1
    return product + timed(lambda: cho_factor(gram.T, lower=True, overwrite_a=True, check_finite=False))[1]


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def fit_and_predict(title: str, history: History) -> float:
    selector, fitting = timed(lambda: Selector.fit(history_arrays(history)))
    key = history.datasets.index[0]
    scores = history.scores[(history.scores["dataset"] == key) & (history.scores["sample"] == FIRST_SAMPLE)]
    target = Target(history.meta_features.loc[key].to_dict(), scores.drop(columns="dataset"), history.models)
    predicting = timed(
        lambda: [ranker.predict(candidates_of(target)) for ranker in (selector.fused, selector.metarank)]
    )[1]
    print(f"{title}: fit {fitting:.2f} s, order and choice of metric {predicting:.3f} s", flush=True)
    return fitting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("datasets", 500), ("metrics", 16), ("models", 150), ("sizes", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    shape = parser.parse_args()
    with threadpool_limits(1):
        fit_and_predict("The starter", starter_history())
        title = ", ".join(f"{name} {count}" for name, count in vars(shape).items())
        fitting = fit_and_predict(title, synthetic_history(**vars(shape)))
        print(f"Peak memory of the process, the history included: {peak_gigabytes():.2f} GB (target under 3)")
        for precision in (np.float64, np.float32):
            baseline = baseline_seconds(shape.datasets * shape.metrics, shape.models, precision)
            print(
                f"Gram product in {precision.__name__} and Cholesky: {baseline:.2f} s, "
                f"ratio {fitting / baseline:.2f} (target 3 or less)"
            )


if __name__ == "__main__":
    main()
