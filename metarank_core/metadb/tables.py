"""The Parquet tables of a snapshot: results, flattened into rows."""

import io
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from metarank_core.keys import digest
from metarank_core.metadb.checksummed import UnknownRecord, read_result
from metarank_core.metadb.keys import RESULTS, dataset_of, table_path
from metarank_core.metadb.records import Accuracy, Description, Imported, Provenance, Result, Scores, StoredTrial
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.samples import IMPORTED

READERS = 16

Tables = dict[str, pd.DataFrame]

_TEXT, _NUMBER, _COUNT = pa.string(), pa.float64(), pa.int64()
# Every row also names the `result` that it came from and that result's `dataset`. Later rows replace earlier ones.
COLUMNS: dict[str, dict[str, Any]] = {
    "results": {"program": _TEXT, "libraries": _TEXT, "device": _TEXT, "arithmetic": _TEXT},
    "descriptions": {"signature": _TEXT, "fingerprints": pa.list_(pa.uint64()), "blocks": pa.list_(_TEXT)},
    "meta_features": {"feature": _TEXT, "value": _NUMBER},
    "scores": {"model": _TEXT, "sample": _COUNT, "metric": _TEXT, "score": _NUMBER, "version": _COUNT, "view": _TEXT},
    "frozen": {"model": _TEXT, "figure": _TEXT, "value": _NUMBER, "view": _TEXT},
    "accuracies": {
        "model": _TEXT,
        "recipe": _TEXT,
        "objective": _TEXT,
        "accuracy": _NUMBER,
        "complete": pa.bool_(),
        "weight": _NUMBER,
        # Missing in imported rows.
        "steps": _COUNT,
        "seconds": _NUMBER,
        "validation": _NUMBER,
        # What keys the run besides its model, recipe and objective.
        "variant": _TEXT,
    },
    "trials": {
        "model": _TEXT,
        "recipe": _TEXT,
        "objective": _TEXT,
        "baseline": _NUMBER,
        "side": _NUMBER,
        "test": _NUMBER,
        "test_images": _COUNT,
        "test_seconds": _NUMBER,
        "size": _COUNT,
        "training_size": _COUNT,
        "head_images": _COUNT,
        "images": _COUNT,
        "samples": _COUNT,
        "validation": _NUMBER,
        "held_out": _NUMBER,
        "held_out_images": _COUNT,
        "last_layer": _NUMBER,
        "seconds": _NUMBER,
    },
    "models": {
        "model": _TEXT,
        "name": _TEXT,
        "architecture": _TEXT,
        "family": _TEXT,
        "pretraining": _TEXT,
        "parameters": _COUNT,
    },
}
MODEL_FACTS = ["architecture", "family", "pretraining", "parameters"]


def tables_of(results: Mapping[str, Result]) -> Tables:
    rows: dict[str, list[tuple[Any, ...]]] = {name: [] for name in COLUMNS}
    for path, result in results.items():
        for name, row in _rows(result):
            rows[name].append((path, result.dataset, *row))
    tables = {}
    for name, columns in COLUMNS.items():
        schema = pa.schema({"result": _TEXT, "dataset": _TEXT, **columns})
        values = list(zip(*rows[name], strict=True)) or [()] * len(schema)
        tables[name] = pa.table(dict(zip(schema.names, values, strict=True)), schema).to_pandas()
    return tables


def _rows(result: Result) -> Iterator[tuple[str, tuple[Any, ...]]]:
    made = getattr(result, "provenance", None) or Provenance(program="")
    libraries = ", ".join(f"{name} {version}" for name, version in made.libraries.items())
    yield "results", (made.program or None, libraries or None, made.device, made.arithmetic)
    if isinstance(result, Description | Imported):
        yield from (("meta_features", item) for item in result.meta_features.items())
    else:
        model = result.model
        yield "models", (model.identity, model.name, *(getattr(model, fact) for fact in MODEL_FACTS))
    match result:
        case Description():
            yield "descriptions", (result.signature, list(result.fingerprints), list(result.blocks))
        case Scores(view=view):
            yield from (("frozen", (model.identity, *figure, view)) for figure in result.frozen.items())
            for sample, parts in result.by_sample.items():
                for part, score in parts.items():
                    yield "scores", (model.identity, sample, part, score, result.versions.get(part), view)
        case Accuracy(training=training, accuracy=accuracy):
            outcome = (accuracy, accuracy is not None, training.weight, training.steps, result.seconds)
            rates = " ".join(f"{rate:g}" for rate in model.learning_rates) or "searched"
            variant = f"rates {rates}" + ("" if made.precision == "auto" else f", {made.precision}")
            validation = result.validation.get(result.learning_rate)
            yield "accuracies", (model.identity, training.label, training.objective, *outcome, validation, variant)
        case StoredTrial(trial=trial):
            values = dict(trial) | dict(result) | {"model": model.identity, "images": trial.pictures}
            yield "trials", tuple(values[column] for column in COLUMNS["trials"])
        case Imported():
            for row in result.accuracies:
                stated = (row.accuracy, True, row.weight, None, row.seconds)
                yield "accuracies", (row.model, row.recipe, row.objective, *stated, None, None)
            unsampled = {name: {IMPORTED: scores} for name, scores in result.scores.items()}
            for name, by_sample in (*unsampled.items(), *result.sampled.items()):
                for sample, parts in by_sample.items():
                    yield from (("scores", (name, sample, *part, None, None)) for part in parts.items())


def read_results(store: Store, paths: list[str]) -> dict[str, Result]:
    """The intact ones that this version understands, in the order asked for."""

    def read(path: str) -> Result | None:
        with suppress(UnknownRecord):
            return read_result(store, path)
        return None

    with ThreadPoolExecutor(READERS) as pool:
        records = pool.map(read, paths)
        return {path: record for path, record in zip(paths, records, strict=True) if record}


def parquet_of(table: pd.DataFrame) -> bytes:
    return table.to_parquet(index=False, compression="zstd")


def parsed_table(name: str, data: bytes) -> pd.DataFrame:
    """With empty columns for those that were added since it was written."""
    table = pq.ParquetFile(io.BytesIO(data)).read()
    added = {column: kind for column, kind in COLUMNS[name].items() if column not in table.column_names}
    for column, kind in added.items():
        table = table.append_column(column, pa.nulls(len(table), kind))
    rows = table.to_pandas()
    if "version" in added:
        # Every built-in metric was at its first version in format 1.
        rows["version"] = rows["version"].mask(rows["sample"] != IMPORTED, 1)
    return rows


def write_table(store: Store, name: str, table: pd.DataFrame) -> str:
    data = parquet_of(table)
    path = table_path(name, digest(data))
    store.write(path, data)
    return path


def is_whole(store: Store, snapshot: Snapshot) -> bool:
    return all(_intact_bytes(store, path) for path in snapshot.tables.values())


def read_tables(store: Store, snapshot: Snapshot, names: Collection[str] = COLUMNS) -> Tables:
    """A snapshot's tables. Damaged and cleaned ones are made again from the results, in memory."""
    tables = _intact_tables(store, snapshot, names)
    if len(tables) == len(names):
        return tables
    tables = _intact_tables(store, snapshot, COLUMNS)
    # Every result has rows in `results` and in another table, so any one table can be spared.
    paths = list(dict.fromkeys(path for table in tables.values() for path in table["result"]))
    if not tables:
        catalogue = snapshot.catalogue
        listed = store.list(RESULTS).keys() - set(catalogue.excluded)
        paths = sorted(path for path in listed if dataset_of(path) in catalogue.datasets)
    return tables_of(read_results(store, paths)) | tables


def _intact_tables(store: Store, snapshot: Snapshot, names: Collection[str]) -> Tables:
    stored = {name: _intact_bytes(store, snapshot.tables[name]) for name in names if name in snapshot.tables}
    empty = tables_of({}) if len(stored) < len(names) else {}
    return {name: empty[name] for name in names if name not in stored} | {
        name: parsed_table(name, data) for name, data in stored.items() if data
    }


def _intact_bytes(store: Store, path: str) -> bytes | None:
    data = store.read(path)
    return data if data and path.endswith(f"-{digest(data)}.parquet") else None
