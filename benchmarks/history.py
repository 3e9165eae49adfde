"""Import and fit a ragged history at two sizes. Ten times the results should cost about ten times as much.

python benchmarks/history.py
"""

import random
import tempfile
import time
from pathlib import Path

from metarank_core.jobs.history.imports import import_results
from metarank_core.metadb.fit import fitted_selector
from metarank_core.metadb.snapshots import current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.settings import load_settings

MODELS_PER_DATASET = 30


def many_models(scale: int, chance: random.Random) -> list[tuple[int, int, int]]:
    return [
        (dataset, model, 0)
        for dataset in range(20 * scale)
        for model in chance.sample(range(100 * scale), MODELS_PER_DATASET)
    ]


def many_recipes(scale: int, chance: random.Random) -> list[tuple[int, int, int]]:
    recipes = 40 * scale
    return [(run % 20, run // recipes, run % recipes) for run in range(100 * scale)]


def cpu_seconds(runs: list[tuple[int, int, int]], folder: Path, chance: random.Random) -> tuple[float, float]:
    """To import the runs, each a dataset, a model and a recipe, and to fit a selector to them."""
    accuracies = [f"d{dataset},m{model},r{recipe},{chance.uniform(20, 99):.2f}" for dataset, model, recipe in runs]
    pairs = sorted({run[:2] for run in runs})
    scores = [f"d{dataset},m{model},logme,{chance.random():.4f}" for dataset, model in pairs]
    (folder / "accuracies.csv").write_text("\n".join(["dataset,model,recipe,accuracy", *accuracies]))
    (folder / "scores.csv").write_text("\n".join(["dataset,model,metric,score", *scores]))
    store, began = Store(str(folder / "store")), time.process_time()
    import_results(store, folder / "accuracies.csv", folder / "scores.csv")
    imported = time.process_time()
    fitted_selector(store, current_snapshot(store), load_settings(starter=False))
    return imported - began, time.process_time() - imported


if __name__ == "__main__":
    for shape in (many_recipes, many_models):
        for scale in (1, 10):
            chance = random.Random(0)
            runs = shape(scale, chance)
            with tempfile.TemporaryDirectory() as folder:
                importing, fitting = cpu_seconds(runs, Path(folder), chance)
            print(f"{shape.__name__}, {len(runs):,} results: import {importing:.2f} s, fit {fitting:.2f} s", flush=True)
