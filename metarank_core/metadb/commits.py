"""Bring results into a snapshot, and tell which are finished."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import pandas as pd

from metarank_core.keys import digest
from metarank_core.metadb.checksummed import with_checksum
from metarank_core.metadb.history import Knowledge
from metarank_core.metadb.keys import RESULTS, dataset_of, first_path, pair_and_kind, repeat_path
from metarank_core.metadb.records import Result
from metarank_core.metadb.snapshots import DatasetEntry, Snapshot, commit
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import is_whole, read_results, read_tables, tables_of, write_table
from metarank_core.recipe import Objective
from metarank_core.selection.backtest.folds import utilities


@dataclass(frozen=True)
class Ledger:
    """Which results exist, by the paths that they stand for. `status` and a refresh both go by it."""

    # Those that are in the history, or that the next commit adds.
    finished: frozenset[str]
    # Those that a rollback took out. They are not finished, and only a forced refresh computes them again.
    withdrawn: frozenset[str]
    # Whether the snapshot lacks a finished result or a whole table.
    stale: bool


def read_ledger(store: Store, snapshot: Snapshot, wanted: Collection[str] | None = None) -> Ledger:
    """The store is listed only if the snapshot lacks one of the `wanted` results."""
    whole = is_whole(store, snapshot)
    finished = set(map(first_path, gathered_results(store, snapshot) - (set() if whole else _lost(store, snapshot))))
    waiting = {} if wanted is not None and finished.issuperset(wanted) else ungathered_results(store, snapshot)
    finished.update(map(first_path, waiting))
    catalogue = snapshot.catalogue
    withdrawn = {first_path(path) for path in catalogue.excluded if dataset_of(path) in catalogue.datasets}
    return Ledger(frozenset(finished), frozenset(withdrawn - finished), stale=bool(waiting) or not whole)


def count_pairs(results: Iterable[str]) -> int:
    """A pair is finished when it has both scores and an accuracy."""
    kinds = defaultdict(set)
    for pair, kind in map(pair_and_kind, results):
        kinds[pair].add(kind)
    return sum(found >= {"scores", "accuracy"} for found in kinds.values())


def gather(store: Store) -> Snapshot:
    """Commit every finished result that the current snapshot lacks, whichever run made it."""

    def add(current: Snapshot) -> Snapshot:
        results = ungathered_results(store, current)
        whole = is_whole(store, current)
        if whole and not results:
            return current
        lost = set() if whole else _lost(store, current)
        return current.changed("refresh", revised_tables(store, current, current.catalogue.datasets, results, lost))

    return commit(store, add)


def contribute(store: Store, reason: str, entries: Sequence[DatasetEntry], results: Mapping[str, Result]) -> Snapshot:
    """Store and commit results that were made outside a refresh, with the datasets that they belong to."""
    stored = {}
    for path, result in results.items():
        if not store.create(path, data := with_checksum(result)):
            path = repeat_path(path, digest(data)[:12])
            store.write(path, data)
        stored[path] = result

    def add(current: Snapshot) -> Snapshot:
        known = current.catalogue.datasets
        # What pictures say of a dataset replaces what an imported table said.
        new = [each for each in entries if each.key not in known or (each.splits and not known[each.key].splits)]
        datasets = known | {entry.key: entry for entry in new}
        return current.changed(
            reason,
            revised_tables(store, current, datasets, stored),
            datasets=datasets,
            excluded=tuple(path for path in current.catalogue.excluded if path not in stored),
        )

    return commit(store, add)


def gathered_results(store: Store, snapshot: Snapshot) -> set[str]:
    """The paths of the results in a snapshot, from one small table."""
    return set(read_tables(store, snapshot, ["results"])["results"]["result"])


def ungathered_results(store: Store, snapshot: Snapshot) -> dict[str, Result]:
    """From one listing. Of two results of one kind for a pair, the newer comes later."""
    known = gathered_results(store, snapshot) | set(snapshot.catalogue.excluded)
    listed = store.list(RESULTS)
    paths = [
        path
        for path in listed.keys() - known
        if path.endswith(".json") and dataset_of(path) in snapshot.catalogue.datasets
    ]
    return read_results(store, sorted(paths, key=lambda path: (pair_and_kind(path), listed[path].modified, path)))


def revised_tables(
    store: Store,
    snapshot: Snapshot,
    datasets: Mapping[str, DatasetEntry],
    added: Mapping[str, Result],
    removed: Collection[str] = (),
) -> dict[str, str]:
    """Write the next snapshot's tables and return their paths. They hold results of `datasets` only."""
    dropped = {*added, *removed}
    new = tables_of(added)
    tables = {}
    for name, old in read_tables(store, snapshot).items():
        rows = pd.concat([old[~old["result"].isin(dropped)], new[name]], ignore_index=True)
        tables[name] = rows[rows["dataset"].isin(datasets.keys())]
    knowledge = Knowledge(tables, datasets)
    by_objective = [utilities(knowledge.history(goal)).assign(objective=goal) for goal in get_args(Objective)]
    known = [datasets[key] for key in sorted(set(tables["results"]["dataset"]))]
    derived = {
        "utilities": pd.concat([table for table in by_objective if len(table)] or by_objective, ignore_index=True),
        "datasets": pd.DataFrame(
            [(entry.key, entry.name, entry.origin) for entry in known], columns=["dataset", "name", "origin"]
        ),
    }
    # Tables that only a later version knows are passed on.
    return snapshot.tables | {name: write_table(store, name, table) for name, table in (tables | derived).items()}


def _lost(store: Store, snapshot: Snapshot) -> set[str]:
    """Results that are damaged both in themselves and in a table, and so have to be computed again."""
    held = {name: set(table["result"]) for name, table in read_tables(store, snapshot).items()}
    described = held["descriptions"] & held["meta_features"]
    rowless = held["results"] - held["scores"] - held["accuracies"] - held["trials"] - described
    return rowless - read_results(store, sorted(rowless)).keys()
