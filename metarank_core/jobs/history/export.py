"""A snapshot's tables as CSV files, with names in place of keys."""

from collections import Counter
from pathlib import Path

from metarank_core.datasets.names import loosely
from metarank_core.errors import InputError
from metarank_core.metadb.fit import history_of
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.selection.backtest.folds import utilities
from metarank_core.settings import Settings
from metarank_core.spreadsheets import as_text

# Lets an import recognise the dataset under any name.
KEY_COLUMN = "dataset_key"


def export_tables(store: Store, snapshot: Snapshot, settings: Settings, folder: Path) -> list[Path]:
    history = history_of(store, snapshot, settings)
    # Versions of a dataset share a name, so each of those keeps the start of its key.
    names = history.datasets["name"]
    holders = Counter(map(loosely, names))
    names = {key: f"{name}@{key[:6]}" if holders[loosely(name)] > 1 else name for key, name in names.items()}
    accuracies = history.accuracies
    tables = {
        "accuracies": accuracies.assign(objective=settings.objective, **{KEY_COLUMN: accuracies["dataset"]}),
        "scores": history.scores,
        "utilities": utilities(history),
        "datasets": history.meta_features.filter(regex="^(?!task2vec:)").rename_axis("dataset").reset_index(),
    }
    files = {name: folder / f"{name}.csv" for name in tables}
    if taken := [file for file in files.values() if file.exists()]:
        raise InputError(f"{taken[0]} exists already. Export to another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        named = table.assign(dataset=table["dataset"].map(names)).map(as_text).rename(columns=as_text)
        named.to_csv(files[name], index=False, encoding="utf-8-sig")
    return list(files.values())
