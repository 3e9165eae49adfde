"""Build the starter history from the suite: its measured accuracies, with our scores and meta-features.

    python scripts/build_starter.py SUITE WORK

WORK is a store that keeps the features and results, so a run that is stopped goes on where it was.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from metarank_core.datasets import Dataset, open_dataset
from metarank_core.features.pool import ExtractorPool
from metarank_core.metadb.checksummed import read_result, write_result
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.keys import accuracy_path, description_path, scores_path
from metarank_core.metadb.records import Accuracy, Provenance, Result, Scores
from metarank_core.metadb.register import pack
from metarank_core.metadb.snapshots import Catalogue, DatasetEntry
from metarank_core.metadb.starter import STARTER
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import parquet_of, tables_of
from metarank_core.metrics.objectives import objective_value
from metarank_core.metrics.registry import builtin_metrics
from metarank_core.ranking.scoring import Scorer, score_versions
from metarank_core.recipe import DEFAULT_RECIPE, Recipe, Training
from metarank_core.samples import FIRST_SAMPLE
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.spec import ModelSpec

# Scoring and measuring every model on every picture would take hours. These are what a recommendation computes.
SIZES = (64, FIRST_SAMPLE)
# The usual favourites, and those that limits on size leave.
MEASURED = ("vit_small", "convnext", "vit_tiny", "efficientnet", "mobilenet", "resnet18")
SUITE_SCRIPT = Provenance(program="the suite's own training script", device="NVIDIA H100", arithmetic="bfloat16")


def computed_results(store: Store, scorer: Scorer, key: str, provenance: Provenance) -> dict[str, Result]:
    metrics = builtin_metrics()

    def description() -> Result:
        plain = scorer.description(key)
        return plain.model_copy(update={"meta_features": plain.meta_features | scorer.task_embedding()})

    def scores(model: ModelSpec) -> Result:
        return Scores(
            dataset=key,
            model=model,
            by_sample={size: scorer.kept_scores(model, size, list(metrics)) for size in SIZES},
            frozen=scorer.frozen_figures(model) if model.name.startswith(MEASURED) else {},
            versions=score_versions(list(metrics)),
        )

    versions = {name: metric.version for name, metric in metrics.items()}
    wanted = {description_path(key): description}
    wanted |= {scores_path(key, model, versions, "auto"): partial(scores, model) for model in default_zoo().values()}
    return {
        path: read_result(store, path)
        or write_result(store, path, compute().model_copy(update={"provenance": provenance}))
        for path, compute in wanted.items()
    }


def measured_results(dataset: Dataset, entry: DatasetEntry, runs: pd.DataFrame) -> dict[str, Result]:
    """The better of each model's two runs. Which test pictures were right gives no F1, which needs the predictions."""
    labels = np.unique([picture.label for picture in dataset.splits["test"]], return_inverse=True)[1]
    results: dict[str, Result] = {}
    for objective in ("accuracy", "balanced_accuracy"):
        training = Training.of(DEFAULT_RECIPE, Recipe(), objective, entry.sizes["train"])
        for name, pair in runs.groupby("model"):
            values = {}
            for run in pair.itertuples():
                predictions = np.where(np.array(list(run.right)) == "1", labels, labels.max() + 1)
                values[run.lr] = objective_value(objective, labels, predictions)
            rate, model = max(values, key=values.__getitem__), default_zoo()[name]
            results[accuracy_path(entry.key, model, training, "auto")] = Accuracy(
                dataset=entry.key,
                model=model,
                training=training,
                accuracy=round(values[rate], 3),
                learning_rate=rate,
                validation={},
                test_size=len(labels),
                seconds=None,
                provenance=SUITE_SCRIPT,
            )
    return results


def main(suite: Path, work: Path) -> None:
    store, extractors = Store(str(work.absolute())), ExtractorPool("auto")
    provenance = Provenance.here(extractors.device_name, extractors.arithmetic)
    entries, results = {}, {}
    for name, runs in pd.read_csv(suite / "runs.csv", dtype={"right": str}).groupby("dataset"):
        print(name, flush=True)
        with open_dataset(suite / f"{name}.zip") as dataset, tempfile.TemporaryDirectory() as folder:
            entry = pack(dataset, Path(folder))[0].model_copy(update={"origin": "starter"})
            entries[entry.key] = entry
            results |= computed_results(store, Scorer(store, dataset, extractors), entry.key, provenance)
            results |= measured_results(dataset, entry, runs)
    # The portfolio's trials stay, and so do the datasets that only they were run on.
    old = Knowledge.starter()
    trials = old.tables["trials"]
    others = {key: old.datasets[key] for key in sorted(set(trials["dataset"]) - entries.keys())}
    for name, table in tables_of(results).items():
        rows = old.tables[name]
        kept = rows[rows["result"].isin(trials["result"]) | rows["dataset"].isin(others)]
        (STARTER / f"{name}.parquet").write_bytes(parquet_of(pd.concat([table, kept], ignore_index=True)))
    (STARTER / "catalogue.json").write_text(Catalogue(datasets=entries | others).model_dump_json(indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("work", type=Path)
    main(**vars(parser.parse_args()))
