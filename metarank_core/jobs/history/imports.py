"""Add other people's results to a store."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from metarank_core.datasets.names import clean, loosely
from metarank_core.errors import InputError
from metarank_core.jobs.history.export import KEY_COLUMN
from metarank_core.keys import KEY_LENGTH
from metarank_core.metadb.commits import contribute
from metarank_core.metadb.history import IMPORTED_PREFIX
from metarank_core.metadb.keys import imported_key, imported_path
from metarank_core.metadb.records import Imported, ImportedAccuracy
from metarank_core.metadb.snapshots import DatasetEntry, Snapshot, current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metadb.tables import read_tables
from metarank_core.recipe import Objective
from metarank_core.samples import IMPORTED
from metarank_core.tables import GAPS, Table, column_name, read_table
from metarank_core.zoo.resolve import default_zoo

IMPORTED_RECIPE = "imported"
SCORE_COLUMNS = ("dataset", "model", "metric", "score")
MAX_TABLE_BYTES = 2**29
# A text column with more values than this names things, and is no meta-feature.
MAX_CATEGORIES = 50
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class ImportSummary:
    datasets: int
    models: int
    accuracies: int
    scores: int
    notes: list[str]
    snapshot: int


def import_results(
    store: Store,
    accuracies: Path,
    scores: Path | None = None,
    datasets: Path | None = None,
    *,
    objective: Objective = "accuracy",
    where: Mapping[str, str] | None = None,
) -> ImportSummary:
    """Every table is checked before anything is written. `where` keeps the rows with those values."""
    notes: list[str] = []
    table = _read(accuracies, ("dataset", "model", "accuracy"), where or {}, strict=True)
    exported = KEY_COLUMN in table.columns
    outcomes = _accuracies(table, objective, exported, notes)
    names, models = ({key[position] for key in outcomes} for position in (0, 1))
    keys = _exported_keys(table) if exported else {}
    scored, described = {}, {}
    # The export of a history without scores has a header and no more.
    if scores and (table := _read(scores, SCORE_COLUMNS, where or {}, empty=exported)).rows:
        scored = _scores(table, exported, notes)
        _check_overlap(table, "datasets", {key[0] for key in scored}, names, notes)
        _check_overlap(table, "models", {key[1] for key in scored}, models, notes)
    if datasets:
        table = _read(datasets, ("dataset",), where or {})
        described = _meta_features(table)
        _check_overlap(table, "datasets", set(_names(table, "dataset")), names, notes)

    rows: dict[str, list[ImportedAccuracy]] = defaultdict(list)
    for (name, _, _), outcome in sorted(outcomes.items()):
        rows[name].append(outcome)
    by_model: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))
    sampled: dict[str, dict[str, dict[int, dict[str, float]]]] = defaultdict(lambda: defaultdict(dict))
    for (name, model, metric, sample), score in sorted(scored.items()):
        (by_model[name][model] if sample == IMPORTED else sampled[name][model].setdefault(sample, {}))[metric] = score
    features: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, feature), value in sorted(described.items()):
        features[name][feature] = value

    snapshot = current_snapshot(store)
    notes += _near_misses(store, snapshot, models)
    # Results under the name of a registered dataset are results on that dataset, unless they state another's key.
    keys = {name: entry.key for entry in snapshot.catalogue.active() for name in entry.names} | keys
    entries = [
        DatasetEntry(key=keys.get(name) or imported_key(name), name=name, origin="imported") for name in sorted(names)
    ]
    records = [
        Imported(
            dataset=entry.key,
            accuracies=tuple(rows[entry.name]),
            scores=by_model[entry.name],
            sampled=sampled[entry.name],
            meta_features=features[entry.name],
        )
        for entry in entries
    ]
    snapshot = contribute(store, f"import {accuracies.name}", entries, {imported_path(each): each for each in records})
    return ImportSummary(
        len(names), len(models), len(outcomes), sum(key[0] in names for key in scored), notes, snapshot.number
    )


def _read(
    path: Path, columns: tuple[str, ...], where: Mapping[str, str], *, strict: bool = False, empty: bool = False
) -> Table:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_TABLE_BYTES // 2**20} MiB.")
        table = read_table(path.read_bytes(), str(path), expected=columns)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    for column, value in where.items():
        if strict or column_name(column) in table.columns:
            kept = zip(table.rows, table.texts(column), strict=True)
            table = replace(table, rows=tuple(row for row, text in kept if text == value))
    for column in columns:
        table.texts(column)
    if not (table.rows or empty):
        raise InputError(f"{path} has no rows{' that match --where' if where else ''}.")
    return table


def _names(table: Table, column: str) -> list[str]:
    names = [clean(text) for text in table.texts(column)]
    if "" in names:
        raise InputError(f"{table.name}, line {table.rows[names.index('')].line} has no {column}.")
    spellings: dict[str, str] = {}
    for row, name in zip(table.rows, names, strict=True):
        if (first := spellings.setdefault(loosely(name), name)) != name and column != "metric":
            raise InputError(
                f"{table.name}, line {row.line} has {name!r} and an earlier line {first!r}. Use one spelling."
            )
    return names


def _accuracies(
    table: Table, objective: Objective, exported: bool, notes: list[str]
) -> dict[tuple[str, str, str], ImportedAccuracy]:
    """In percent. The values are shares if none is above 1 and none has a percent sign."""
    values = table.numbers("accuracy")
    known = [(row, value) for row, value in zip(table.rows, values, strict=True) if value is not None]
    if not known:
        raise InputError(f"{table.name} has no accuracies.")
    for row, value in known:
        if not 0 <= value <= 100:
            raise InputError(f"{table.name}, line {row.line}: an accuracy of {value:g} is not between 0 and 100.")
    names, models = _names(table, "dataset"), _names(table, "model")
    if not (exported or table.has_percent_signs("accuracy")):
        _check_one_unit(table, names, values)
        if max(value for _, value in known) <= 1:
            values = [None if value is None else round(100 * value, 10) for value in values]
            notes.append("No accuracy is above 1, so all were read as shares.")
    recipes = table.texts("recipe") if "recipe" in table.columns else [""] * len(names)
    keys = list(zip(names, models, (recipe or IMPORTED_RECIPE for recipe in recipes), strict=True))
    details = dict(zip(keys, _exported_details(table), strict=True)) if exported else {}
    return {
        key: ImportedAccuracy.model_validate(
            {"model": key[1], "recipe": key[2], "objective": objective, "accuracy": value, **details.get(key, {})}
        )
        for key, value in _by_key(table, keys, values, notes).items()
    }


def _exported_details(table: Table) -> list[dict[str, object]]:
    details: list[dict[str, object]] = []
    columns = (table.texts("objective"), table.numbers("weight"), table.numbers("seconds"))
    for row, objective, weight, seconds in zip(table.rows, *columns, strict=True):
        if objective not in get_args(Objective) or not 0 < (weight or 0) <= 1:
            raise InputError(f"{table.name}, line {row.line} needs a known objective, and a weight from 0 to 1.")
        details.append({"objective": objective, "weight": weight, "seconds": seconds})
    return details


def _exported_keys(table: Table) -> dict[str, str]:
    keys = {}
    for row, name, key in zip(table.rows, _names(table, "dataset"), table.texts(KEY_COLUMN), strict=True):
        if key and not re.fullmatch(rf"[0-9a-f]{{{KEY_LENGTH}}}", key):
            raise InputError(f"{table.name}, line {row.line}: {key!r} is no key that `export` wrote. Leave it empty.")
        if key:
            keys[name] = key
    return keys


def _scores(table: Table, exported: bool, notes: list[str]) -> dict[tuple[str, str, str, int], float]:
    """Our own keep their sample sizes. Of anyone else's, the largest sample stands for all."""
    names, models, metrics = (_names(table, column) for column in SCORE_COLUMNS[:3])
    metrics = [(metric if exported else loosely(metric)).removeprefix(IMPORTED_PREFIX) for metric in metrics]
    sized = "sample" in table.columns and (
        exported or all(re.fullmatch(r"\d+([.,]0)?", text) for text in table.texts("sample"))
    )
    samples = [int(size or IMPORTED) for size in table.numbers("sample")] if sized else [IMPORTED] * len(names)
    found = _by_key(table, zip(names, models, metrics, samples, strict=True), table.numbers("score"), notes)
    if exported:
        return found
    if len(set(samples)) > 1:
        notes.append(f"{table.name} has several sample sizes, and each score was taken at its largest.")
    return {(*key[:3], IMPORTED): score for key, score in sorted(found.items())}


def _near_misses(store: Store, snapshot: Snapshot, models: set[str]) -> list[str]:
    """A name without its tag may stand for other weights, so it is reported and never guessed."""
    known = read_tables(store, snapshot, ["models"])["models"]
    identities = {spec.identity: name for name, spec in default_zoo().items()}
    identities |= dict(zip(known["model"], known["name"], strict=True))
    meant = {loosely(short): full for full, name in identities.items() for short in (name, name.partition(".")[0])}
    return [
        f"The results of {model} do not count towards {meant[loosely(model)]}. If that is the model, write this name."
        for model in sorted(models - identities.keys())
        if loosely(model) in meant
    ]


def _check_one_unit(table: Table, names: list[str], values: list[float | None]) -> None:
    """A run near chance can score under 1%, but a dataset on which every run does was written in shares."""
    best: dict[str, float] = defaultdict(float)
    for name, value in zip(names, values, strict=True):
        best[name] = max(best[name], value or 0)
    if max(best.values()) > 1 and (low := next((name for name in best if 0 < best[name] <= 1), None)):
        raise InputError(
            f"{table.name}, line {table.rows[names.index(low)].line}: the accuracies of {low!r} are all at most 1, "
            "but others are percentages. Use one unit in the whole table, or write percent signs."
        )


def _by_key[Key: tuple[object, ...]](
    table: Table, keys: Iterable[Key], values: Iterable[float | None], notes: list[str]
) -> dict[Key, float]:
    """Gaps are left out and exact repeats count once. Repeats that disagree are refused."""
    found: dict[Key, tuple[int, float]] = {}
    gaps = 0
    for row, key, value in zip(table.rows, keys, values, strict=True):
        if value is None:
            gaps += 1
        elif (first := found.setdefault(key, (row.line, value)))[1] != value:
            raise InputError(
                f"{table.name}, lines {first[0]} and {row.line} give different values for {key[0]} and {key[1]}. "
                "Keep one of them, tell them apart in a `recipe` column, or choose rows with --where COLUMN=VALUE."
            )
    if gaps:
        notes.append(f"{table.name}: {gaps:,} of {len(table.rows):,} rows have no value and were left out.")
    return {key: value for key, (_, value) in found.items()}


def _meta_features(table: Table) -> dict[tuple[str, str], float]:
    """Numbers as they are, yes and no as 1 and 0, and other text as one feature for each value."""
    names = _names(table, "dataset")
    features: dict[tuple[str, str], float] = {}
    for column in (column for column in table.columns if column != "dataset"):
        texts = [None if text.casefold() in GAPS else loosely(text) for text in table.texts(column)]
        written = set(filter(None, texts))
        by_feature: dict[str, list[float | None]] = {}
        if written <= TRUTHS.keys():
            by_feature[column] = [TRUTHS[text] if text else None for text in texts]
        elif 2 * sum(bool(re.fullmatch(r"[\d\s.,'%e+\u2212-]+", text)) for text in written) > len(written):
            by_feature[column] = table.numbers(column)
        elif 1 < len(written) <= MAX_CATEGORIES:
            by_feature = {
                f"{column}={kind}": [float(text == kind) if text else None for text in texts] for kind in written
            }
        for feature, values in by_feature.items():
            features |= _by_key(table, ((name, feature) for name in names), values, [])
    return features


def _check_overlap(table: Table, kind: str, its: set[str], known: set[str], notes: list[str]) -> None:
    if not its & known:
        raise InputError(f"{table.name} names none of the {kind} that have accuracies, such as {min(known)!r}.")
    if strangers := sorted(its - known):
        notes.append(f"{table.name}: {kind} without accuracies count for nothing: {', '.join(strangers[:10])}.")
