"""A snapshot's tables and the starter's, as the history that selectors learn from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Self

import pandas as pd

from metarank_core.metadb.keys import first_path, imported_key
from metarank_core.metadb.selectors import Known
from metarank_core.metadb.snapshots import DatasetEntry, Snapshot
from metarank_core.metadb.starter import STARTER, starter_catalogue
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import COLUMNS, MODEL_FACTS, Tables, parsed_table, read_tables
from metarank_core.metrics.registry import builtin_metrics
from metarank_core.recipe import Objective
from metarank_core.samples import IMPORTED, PROBE, QUICK_PREFIX, QUICK_PROBE
from metarank_core.selection.history import History

IMPORTED_PREFIX = "imported:"
# Two datasets are one family when this share of the smaller one's sampled pictures is in both.
MIN_OVERLAP = 0.2
# Blank pictures look alike in any dataset.
MIN_SHARED = 3


@dataclass(frozen=True)
class Knowledge:
    """Results under every objective, and the datasets that they belong to."""

    tables: Tables
    datasets: Mapping[str, DatasetEntry]

    @classmethod
    def of(cls, store: Store, snapshot: Snapshot, *, starter: bool) -> Self:
        datasets = snapshot.catalogue.datasets
        # Results that were imported under a name belong to the dataset that was later registered under it.
        homes = {imported_key(name): entry.key for entry in snapshot.catalogue.active() for name in entry.names}
        tables = read_tables(store, snapshot)
        if homes.keys() & datasets.keys():
            tables = {
                name: rows.assign(dataset=rows["dataset"].map(lambda key: homes.get(key, key)).astype(str))
                for name, rows in tables.items()
            }
        if not starter:
            return cls(tables, datasets)
        shipped = cls.starter()
        # The store's rows come last, so they replace the starter's for the same dataset.
        joined = {name: pd.concat([shipped.tables[name], tables[name]], ignore_index=True) for name in COLUMNS}
        trained = set(tables["accuracies"].dropna(subset="steps")["dataset"])
        own = {key: entry for key, entry in datasets.items() if key in trained or key not in shipped.datasets}
        return cls(joined, {**shipped.datasets, **own})

    @classmethod
    def starter(cls) -> Self:
        tables = {name: parsed_table(name, (STARTER / f"{name}.parquet").read_bytes()) for name in COLUMNS}
        return cls(tables, starter_catalogue().datasets)

    def without(self, dataset: str) -> Knowledge:
        """As if nothing had been measured on the dataset's family."""
        family = self._families(sorted(self.datasets))
        hidden = [key for key in family if family[key] == family[dataset]]
        return Knowledge(
            {name: rows[~rows["dataset"].isin(hidden)] for name, rows in self.tables.items()}, self.datasets
        )

    def history(self, objective: Objective) -> History:
        accuracies = self._accuracies(objective)
        keys = sorted(set(accuracies["dataset"]))
        entries = [self.datasets[key] for key in keys]
        family = self._families(keys)
        meta_features = _latest(self.tables["meta_features"], keys, ["feature"])
        return History(
            datasets=pd.DataFrame(
                [(entry.name, family[entry.key], entry.origin) for entry in entries],
                columns=["name", "family", "origin"],
                index=pd.Index(keys, name="dataset"),
            ),
            meta_features=meta_features.pivot(index="dataset", columns="feature", values="value").reindex(keys),
            accuracies=accuracies[["dataset", "model", "recipe", "accuracy", "weight", "seconds"]],
            scores=self._scores(keys)[["dataset", "model", "sample", "metric", "score"]],
            frozen=self._frozen(keys, objective)[["dataset", "model", "figure", "value"]],
            models=self.tables["models"].drop_duplicates("model", keep="last").set_index("model")[MODEL_FACTS],
        )

    def trials(self) -> pd.DataFrame:
        """Those with a fitted head, each with its dataset's `family` and `name` and its model's facts."""
        rows = self.tables["trials"].dropna(subset="held_out")
        rows = rows[~rows["result"].map(first_path).duplicated(keep="last")]
        family = self._families(sorted(set(rows["dataset"])))
        names = {key: self.datasets[key].name for key in family}
        models = self.tables["models"].drop_duplicates("model", keep="last").set_index("model")
        facts = {fact: rows["model"].map(models[fact].to_dict()) for fact in ("pretraining", "parameters")}
        return rows.assign(family=rows["dataset"].map(family), name=rows["dataset"].map(names), **facts)

    def measured(self, objective: Objective) -> dict[str, dict[str, dict[str, Known]]]:
        """Results by dataset, then recipe, then model. Imported ones may be of other pictures, and are left out."""
        known: dict[str, dict[str, dict[str, Known]]] = {}
        for row in self._accuracies(objective).dropna(subset="steps").itertuples():
            result = Known(row.accuracy, None if pd.isna(row.validation) else row.validation)
            known.setdefault(row.dataset, {}).setdefault(row.recipe, {})[row.model] = result
        return known

    def _families(self, datasets: list[str]) -> dict[str, str]:
        descriptions = _latest(self.tables["descriptions"], datasets, [])
        fingerprints = dict(zip(descriptions["dataset"], descriptions["fingerprints"], strict=True))
        return families([self.datasets[key] for key in datasets], fingerprints)

    def _accuracies(self, objective: Objective) -> pd.DataFrame:
        """One row for each dataset, model and recipe."""
        identity = ["dataset", "model", "recipe"]
        rows = self.tables["accuracies"].reset_index(drop=True)
        rows = rows[rows["objective"] == objective]
        imported, runs = rows[rows["steps"].isna()], rows[rows["steps"].notna()]
        runs = runs[~runs["result"].map(first_path).duplicated(keep="last") & runs["complete"]]
        # Runs that differ in the model's learning rates or in precision are judged as the rates of one sweep are.
        runs = runs.loc[runs["validation"].fillna(runs["accuracy"]).sort_values(kind="stable").index]
        beaten = runs[runs.duplicated(identity, keep="last")]
        variant = beaten["variant"].fillna(beaten["result"].map(first_path).astype(str).str[-11:-5])
        runs.loc[beaten.index, "recipe"] = [f"{a} ({b})" for a, b in zip(beaten["recipe"], variant, strict=True)]
        return pd.concat([imported, runs]).drop_duplicates(identity, keep="last").sort_index().reset_index(drop=True)

    def _frozen(self, datasets: list[str], objective: Objective) -> pd.DataFrame:
        rows, prefix = _latest(self.tables["frozen"], datasets, ["model", "figure"]), f"{objective}:"
        figures = rows["figure"].astype(str).str
        return rows.assign(figure=figures.removeprefix(prefix))[figures.startswith(prefix)]

    def _scores(self, datasets: list[str]) -> pd.DataFrame:
        """Of one version of each metric: the installed one or, for a user's metric, the one that ran last."""
        rows = self.tables["scores"]
        current = rows.groupby("metric")["version"].last().to_dict()
        current |= {part: metric.version for metric in builtin_metrics().values() for part in metric.parts}
        current[QUICK_PROBE] = current[PROBE]
        rows = rows[rows["version"].isna() | (rows["version"] == rows["metric"].map(current))]
        rows = _latest(_with_resolution(rows), datasets, ["model", "sample", "metric"])
        imported = rows["sample"] == IMPORTED
        if imported.any() and not imported.all():
            return rows.assign(metric=rows["metric"].mask(imported, IMPORTED_PREFIX + rows["metric"]))
        return rows


def _with_resolution(rows: pd.DataFrame) -> pd.DataFrame:
    """Version 0.2 computed every metric at the quick resolution. Only its results have the probe just once."""
    own = rows[rows["sample"] != IMPORTED]
    with_probe, with_quick_probe = (set(own.loc[own["metric"] == name, "result"]) for name in (PROBE, QUICK_PROBE))
    is_quick = rows["result"].isin(with_probe - with_quick_probe) & (rows["sample"] != IMPORTED)
    return rows.assign(metric=rows["metric"].mask(is_quick, QUICK_PREFIX + rows["metric"].astype(str)))


def _latest(rows: pd.DataFrame, datasets: list[str], identity: list[str]) -> pd.DataFrame:
    """A view that the user chose stands in for the automatic one only where that is missing."""
    rows = rows[rows["dataset"].isin(datasets)]
    if "view" in rows:
        chosen = rows["view"].fillna("auto") != "auto"
        rows = pd.concat([rows[chosen], rows[~chosen]])
    return rows.drop_duplicates(["dataset", *identity], keep="last").reset_index(drop=True)


def families(entries: Iterable[DatasetEntry], fingerprints: Mapping[str, Iterable[int]]) -> dict[str, str]:
    """Each dataset's family of versions and copies, which is the key of one member.

    Shared pictures join two datasets. A name does so only for a dataset whose pictures are unknown.
    """
    by_key = {entry.key: entry for entry in entries}
    names = {key: entry.name.casefold() for key, entry in by_key.items()}
    distinct = {key: set(prints) for key, prints in fingerprints.items() if key in by_key}
    holders = defaultdict(list)
    for key, prints in distinct.items():
        for fingerprint in prints:
            holders[fingerprint].append(key)
    # The samples of two large versions overlap little, so a shared name asks for less.
    links = [
        (a, b)
        for (a, b), count in Counter(pair for keys in holders.values() for pair in combinations(keys, 2)).items()
        if count >= MIN_SHARED
        and (names[a] == names[b] or count >= MIN_OVERLAP * min(len(distinct[a]), len(distinct[b])))
    ]
    by_split: dict[str, str] = {}
    by_name: dict[str, str] = {}
    for key, entry in sorted(by_key.items(), key=lambda item: (not item[1].splits, item[1].origin != "own")):
        links += [(key, by_split.setdefault(split, key)) for split in entry.splits.values()]
        namesake = by_name.setdefault(names[key], key)
        if not entry.splits:
            links.append((key, namesake))

    parent = {key: key for key in by_key}

    def root(key: str) -> str:
        while parent[key] != key:
            key = parent[key]
        return key

    for link in links:
        earlier, later = sorted(map(root, link))
        parent[later] = earlier
    return {key: root(key) for key in by_key}


def starter_history(objective: Objective = "accuracy") -> History:
    return Knowledge.starter().history(objective)
