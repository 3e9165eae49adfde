"""Time all metrics for one model against one Gram matrix and its eigendecomposition.

    python -m benchmarks.metrics [--suite SUITE --features FOLDER]

With SUITE, the metrics are also timed on its features, against the seconds recorded there for the authors' code.
FOLDER keeps those features between runs. The metrics run on one core.
"""

import argparse
import csv
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.commit import measured_commit
from metarank_core import extract_features
from metarank_core.metrics import score_parts
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.metrics.registry import builtin_metrics
from metarank_core.zoo.resolve import default_zoo

# Rows, columns, classes and repeats.
SHAPES = {"wide": (650, 2048, 20, 5), "tall": (50_000, 1024, 200, 1)}
SOURCE_CLASSES = 1000


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    timings = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        timings.append(time.process_time() - start)
    return min(timings)


def peak_bytes(work: Callable[[], object]) -> int:
    """Of the arrays that `work` allocates. Its inputs and LAPACK's own workspace are not counted."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def synthetic_model(rows: int, columns: int, classes: int) -> tuple[Floats, Indices, Floats]:
    """Rectified features of full rank with a decaying spectrum and overlapping classes, and their logits."""
    random = np.random.default_rng(0)
    labels = np.arange(rows) % classes
    latent = random.normal(size=(rows, 256)) + 0.5 * random.normal(size=(classes, 256))[labels]
    features = latent @ (random.normal(size=(256, columns)) / np.sqrt(np.arange(1, 257))[:, None])
    features += random.normal(size=features.shape)
    np.maximum(features, 0, out=features)
    return features, labels, latent @ random.normal(scale=0.15, size=(256, SOURCE_CLASSES))


def gram_and_eigenvectors(features: Floats) -> object:
    rows, columns = features.shape
    return np.linalg.eigh(features @ features.T if rows < columns else features.T @ features)


def against_decomposition(rows: int, columns: int, classes: int, repeats: int) -> None:
    features, labels, logits = synthetic_model(rows, columns, classes)
    score = partial(score_parts, features, labels, logits, list(builtin_metrics()))
    baseline = cpu_seconds(partial(gram_and_eigenvectors, features), repeats)
    product = cpu_seconds(score, repeats)
    print(
        f"{rows:,} x {columns:,}, {classes} classes: all metrics {product:.2f} s, "
        f"Gram and eigendecomposition {baseline:.3f} s, ratio {product / baseline:.1f} (target 20 or less); "
        f"peak memory {peak_bytes(score) / features.nbytes:.1f}x the float64 features (target 4 or less)"
    )


def authors_seconds(table: Path) -> dict[str, float]:
    """By DATASET@MODEL. The table repeats a metric's seconds for each of its parts."""
    metric_of = {part: metric.name for metric in builtin_metrics().values() for part in metric.parts}
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            seconds[f"{row['dataset']}@{row['model']}"][metric_of[row["metric"]]] = float(row["seconds"])
    return {pair: sum(by_metric.values()) for pair, by_metric in seconds.items()}


def save_features(suite: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for dataset in sorted({pair.partition("@")[0] for pair in authors_seconds(suite / "authors_scores.csv")}):
        missing = [model for model in default_zoo() if not (folder / f"{dataset}@{model}.npz").exists()]
        extracted = missing and extract_features(suite / f"{dataset}.zip", missing)
        for model in missing:
            arrays = {"features": extracted.features[model], "logits": extracted.logits.get(model, np.empty(0))}
            np.savez(folder / f"{dataset}@{model}.npz", labels=extracted.labels, **arrays)


def against_authors(folder: Path, table: Path) -> None:
    recorded = authors_seconds(table)
    paths = [folder / f"{pair}.npz" for pair in recorded]
    product = 0.0
    for path in paths:
        with np.load(path) as arrays:
            features, labels, logits = arrays["features"], arrays["labels"], arrays.get("logits")
        if logits is not None and logits.size == 0:
            logits = None
        product += cpu_seconds(partial(score_parts, features, labels, logits, list(builtin_metrics())))
    authors = sum(recorded[path.stem] for path in paths)
    print(
        f"{len(paths)} (dataset, model) pairs: all metrics and the probes {product:.1f} s, "
        f"the authors' code as recorded {authors:.1f} s, {authors / product:.1f}x faster (target 30 or more)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--features", type=Path, metavar="FOLDER")
    parser.add_argument("--suite", type=Path)
    arguments = parser.parse_args()
    if (arguments.features is None) != (arguments.suite is None):
        parser.error("--suite and --features go together")
    if arguments.suite:
        arguments.features /= measured_commit()
        save_features(arguments.suite, arguments.features)
    with threadpool_limits(1):
        for shape in arguments.shapes:
            against_decomposition(*SHAPES[shape])
        if arguments.features is not None:
            against_authors(arguments.features, arguments.suite / "authors_scores.csv")


if __name__ == "__main__":
    main()
