"""Add a run that the user made with their own training code."""

from pathlib import Path
from typing import Any

from metarank_core.datasets import ReadOptions
from metarank_core.errors import InputError
from metarank_core.features.pool import ExtractorPool
from metarank_core.files import scratch_folder
from metarank_core.metadb.commits import contribute
from metarank_core.metadb.keys import description_path, imported_path, scores_path
from metarank_core.metadb.opening import open_data
from metarank_core.metadb.records import Imported, ImportedAccuracy, Result
from metarank_core.metadb.register import pack
from metarank_core.metadb.store import Store
from metarank_core.metrics import available_metrics
from metarank_core.ranking.records import scores_record, scoring_provenance
from metarank_core.ranking.scoring import Scorer
from metarank_core.settings import load_settings
from metarank_core.zoo.resolve import resolve_models


def record_result(
    data: str | Path,
    model: Any,
    accuracy: float,
    *,
    recipe: str = "own",
    seconds: float | None = None,
    options: ReadOptions | None = None,
    **settings: Any,
) -> int:
    """Tell the history what fine-tuning `model` on `data` reached, in percent, and return the new snapshot's number.

    `data` and `model` are given as to `recommend`, and the model is scored on the pictures, which stay where they are.
    Accuracies are compared only under one `recipe`, which names your way of training; a later result for the same
    three replaces this one. Any setting, such as `store` or `objective`, can be given by name.
    """
    if not (accuracy == 0 or 1 < accuracy <= 100):
        raise InputError(f"An accuracy is given in percent, above 1 and up to 100, and {accuracy!r} is not.")
    chosen = load_settings(**settings)
    spec, *others = resolve_models([model])
    if others:
        raise InputError(f"{model!r} names {len(others) + 1} models, but a result belongs to one.")
    store, versions = Store(chosen.store), {name: metric.version for name, metric in available_metrics().items()}
    with open_data(store, data, options) as dataset:
        with scratch_folder() as folder:
            entry = pack(dataset, folder)[0]
        scorer = Scorer(store, dataset, ExtractorPool(chosen.precision, chosen.device), chosen.view)
        provenance = scoring_provenance(chosen.precision, chosen.device)
        description = scorer.description(entry.key).model_copy(update={"provenance": provenance})
        scores = scores_record(scorer, entry.key, spec, list(versions), provenance, chosen.view)
    run = ImportedAccuracy(
        model=spec.identity, recipe=recipe, objective=chosen.objective, accuracy=accuracy, seconds=seconds
    )
    stated = Imported(dataset=entry.key, accuracies=(run,), scores={}, meta_features={})
    results: dict[str, Result] = {
        description_path(entry.key): description,
        scores_path(entry.key, spec, versions, chosen.precision, chosen.view): scores,
        imported_path(stated): stated,
    }
    return contribute(store, f"record {spec.name} on {entry.name}", [entry], results).number
