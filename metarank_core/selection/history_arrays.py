"""A history and a target as dense arrays, with NaN for what is missing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from metarank_core.errors import InputError
from metarank_core.metrics import combine
from metarank_core.samples import FIRST_SAMPLE, QUICK_PREFIX, QUICK_PROBE
from metarank_core.selection.agreement import weighted_tau
from metarank_core.selection.arrays import Flags, Floats, Indices, positions, ratio, take
from metarank_core.selection.history import History, Target
from metarank_core.selection.meta_space import EMBEDDING_PREFIX, transformed


@dataclass(frozen=True)
class Zoo:
    """Models and their facts. An unknown fact is empty or NaN."""

    names: tuple[str, ...]
    pretrainings: tuple[str, ...]
    log_parameters: Floats


@dataclass(frozen=True)
class Scores:
    """At one sample size."""

    metrics: tuple[str, ...]
    # (metrics, datasets, models) in a history, and (metrics, models) for candidates.
    values: Floats

    def of(self, metrics: Sequence[str]) -> Floats:
        return take(self.values, positions(metrics, self.metrics), axis=0)


@dataclass(frozen=True)
class Candidates:
    """A target. Its models are in order of name, so that the order of a list decides nothing."""

    meta_features: Mapping[str, float]
    zoo: Zoo
    scores: dict[int, Scores]
    # By sample size, (models,): the quick probe, which the fused ranker goes by.
    probes: dict[int, Floats]
    recipe: str

    @property
    def sample(self) -> int:
        """The largest size that was scored."""
        return max(self.scores, default=FIRST_SAMPLE)


@dataclass(frozen=True)
class HistoryArrays:
    """A history. A study is one dataset under one recipe: accuracies are compared only within one."""

    datasets: np.ndarray
    names: np.ndarray
    families: np.ndarray
    origins: np.ndarray
    meta_names: tuple[str, ...]
    # (datasets, features), transformed.
    meta: Floats
    zoo: Zoo
    scores: dict[int, Scores]
    # By sample size, (datasets, models).
    probes: dict[int, Floats]
    # (studies,)
    study_dataset: Indices
    study_recipe: np.ndarray
    # (studies, models). The weight is 0 where the accuracy is missing.
    accuracy: Floats
    run_weight: Floats
    seconds: Floats
    # By dataset and model: what the frozen model measured.
    frozen: dict[tuple[str, str], dict[str, float]]
    _utilities: dict[int, Floats] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def study_weight(self) -> Floats:
        """1 for a full recipe and less for a trial."""
        return self.run_weight.max(axis=1, initial=0)

    @cached_property
    def weight(self) -> Floats:
        """(studies, models). A family's runs of one model together count as much as the fullest of them."""
        codes = np.unique(self.families, return_inverse=True)[1][self.study_dataset]
        total, fullest = np.zeros((2, len(self.datasets), len(self.zoo.names)))
        np.add.at(total, codes, self.run_weight)
        np.maximum.at(fullest, codes, self.run_weight)
        return self.run_weight * ratio(fullest, total * self.run_weight.max(initial=0))[codes]

    @cached_property
    def dataset_weight(self) -> Floats:
        """The datasets of a family share a weight of 1."""
        _, codes, sizes = np.unique(self.families, return_inverse=True, return_counts=True)
        return 1 / sizes[codes]

    @cached_property
    def main_study(self) -> Indices:
        """For each dataset, the study that says most about the order of its models."""
        counts = (self.run_weight > 0).sum(axis=1)
        order = np.lexsort((-counts, -self.study_weight, counts < 2, self.study_dataset))
        return order[np.unique(self.study_dataset[order], return_index=True)[1]]

    @cached_property
    def utility_weight(self) -> Floats:
        """(datasets,): less for one of several in a family, and for a trial."""
        return self.dataset_weight * ratio(self.study_weight[self.main_study], self.study_weight.max(initial=0))

    def utilities(self, sample: int) -> Floats:
        """(datasets, metrics): Eq. 1 within each dataset's main study."""
        if sample not in self._utilities:
            scores, accuracy = self.scores[sample].values, self.accuracy[self.main_study]
            table = np.empty((len(accuracy), len(scores)))
            for dataset, tried in enumerate(~np.isnan(accuracy)):
                table[dataset] = weighted_tau(scores[:, dataset, tried], accuracy[dataset, tried])
            self._utilities[sample] = table
        return self._utilities[sample]

    def description(self, embedding: bool = False) -> tuple[tuple[str, ...], Floats]:
        """The names and values of the plain meta-features, or of the task embedding."""
        kept = [i for i, name in enumerate(self.meta_names) if name.startswith(EMBEDDING_PREFIX) == embedding]
        return tuple(self.meta_names[i] for i in kept), self.meta[:, kept]

    def only_datasets(self, kept: Flags) -> HistoryArrays:
        studies = kept[self.study_dataset]
        return replace(
            self,
            datasets=self.datasets[kept],
            names=self.names[kept],
            families=self.families[kept],
            origins=self.origins[kept],
            meta=self.meta[kept],
            scores={size: Scores(at.metrics, at.values[:, kept]) for size, at in self.scores.items()},
            probes={size: at[kept] for size, at in self.probes.items()},
            study_dataset=(kept.cumsum() - 1)[self.study_dataset[studies]],
            study_recipe=self.study_recipe[studies],
            accuracy=self.accuracy[studies],
            run_weight=self.run_weight[studies],
            seconds=self.seconds[studies],
        )

    def without_models(self, hidden: Flags) -> HistoryArrays:
        """As if these models had been neither scored nor fine-tuned."""
        return replace(
            self,
            scores={size: Scores(at.metrics, np.where(hidden, np.nan, at.values)) for size, at in self.scores.items()},
            probes={size: np.where(hidden, np.nan, at) for size, at in self.probes.items()},
            accuracy=np.where(hidden, np.nan, self.accuracy),
            run_weight=np.where(hidden, 0, self.run_weight),
        )


def history_arrays(history: History) -> HistoryArrays:
    """Of the datasets and models that have an accuracy. Repeated rows are averaged."""
    runs = history.accuracies.reindex(columns=["dataset", "model", "recipe", "accuracy", "weight", "seconds"])
    runs = runs[np.isfinite(runs["accuracy"].to_numpy(float)) & (runs["weight"].to_numpy(float) > 0)]
    datasets, dataset_codes = _coded(runs["dataset"])
    models, model_codes = _coded(runs["model"])
    recipes, recipe_codes = _coded(runs["recipe"])
    studies, study_codes = np.unique(dataset_codes * len(recipes) + recipe_codes, return_inverse=True)
    accuracy, run_weight, seconds = (
        _dense((study_codes, model_codes), (len(studies), len(models)), runs[column].to_numpy(float))
        for column in ("accuracy", "weight", "seconds")
    )
    facts = history.datasets.reindex(index=datasets, columns=["name", "family", "origin"])
    meta = history.meta_features.reindex(index=datasets).sort_index(axis=1)
    meta_names = tuple(map(str, meta.columns))
    frozen: dict[tuple[str, str], dict[str, float]] = {}
    for dataset, model, figure, value in history.frozen.reindex(
        columns=["dataset", "model", "figure", "value"]
    ).to_numpy():
        frozen.setdefault((dataset, model), {})[figure] = value
    scores, probes = _scores_and_probes(history.scores, datasets, models)
    return HistoryArrays(
        datasets=np.array(datasets, dtype=object),
        names=np.array(_texts(facts["name"], datasets), dtype=object),
        families=np.array(_texts(facts["family"], datasets), dtype=object),
        origins=np.array(_texts(facts["origin"], ["own"] * len(datasets)), dtype=object),
        meta_names=meta_names,
        meta=transformed(meta_names, meta.to_numpy(float)),
        zoo=_zoo(history.models, models),
        scores=scores,
        probes=probes,
        study_dataset=studies // max(len(recipes), 1),
        study_recipe=np.array(recipes, dtype=object)[studies % max(len(recipes), 1)],
        accuracy=accuracy,
        run_weight=np.nan_to_num(run_weight),
        seconds=seconds,
        frozen=frozen,
    )


def candidates_of(target: Target) -> Candidates:
    """The candidates are the rows of `target.models`, or the scored models if it has none."""
    names = target.models.index if len(target.models.index) else target.scores.get("model", [])
    models = sorted(set(map(str, names)))
    if not models:
        raise InputError("There is no model to rank. Name at least one.")
    scores, probes = _scores_and_probes(target.scores.assign(dataset=""), [""], models)
    return Candidates(
        meta_features=target.meta_features,
        zoo=_zoo(target.models, models),
        scores={size: Scores(at.metrics, at.values[:, 0]) for size, at in scores.items()},
        probes={size: at[0] for size, at in probes.items()},
        recipe=target.recipe,
    )


def _coded(column: pd.Series) -> tuple[list[str], Indices]:
    codes, names = pd.factorize(column, sort=True, use_na_sentinel=False)
    return list(map(str, names)), codes


def _positions(column: pd.Series, among: Sequence[str]) -> Indices:
    names, codes = _coded(column)
    return positions(names, among)[codes]


def _texts(column: pd.Series, defaults: Sequence[str]) -> tuple[str, ...]:
    return tuple(text if isinstance(text, str) else other for text, other in zip(column, defaults, strict=True))


def _dense(codes: tuple[Indices, ...], shape: tuple[int, ...], values: Floats) -> Floats:
    known = np.isfinite(values)
    size = int(np.prod(shape))
    if not known.any():
        return np.full(shape, np.nan)
    cells = np.ravel_multi_index(tuple(code[known] for code in codes), shape)
    counts = np.bincount(cells, minlength=size).astype(float)
    return ratio(np.bincount(cells, values[known], size).astype(float), counts, np.nan).reshape(shape)


def _zoo(table: pd.DataFrame, models: Sequence[str]) -> Zoo:
    facts = table[~table.index.duplicated()].reindex(index=models, columns=["pretraining", "parameters"])
    parameters = facts["parameters"].to_numpy(float, na_value=np.nan)
    return Zoo(
        names=tuple(models),
        pretrainings=_texts(facts["pretraining"], [""] * len(models)),
        log_parameters=np.log(np.where(parameters > 0, parameters, np.nan)),
    )


def _scores_and_probes(
    rows: pd.DataFrame, datasets: Sequence[str], models: Sequence[str]
) -> tuple[dict[int, Scores], dict[int, Floats]]:
    """Scores at a reduced resolution never pass for those of the metrics."""
    if rows.empty:
        return {}, {}
    is_quick = rows["metric"].str.startswith(QUICK_PREFIX)
    probes = _scores(rows[rows["metric"] == QUICK_PROBE], datasets, models)
    return _scores(rows[~is_quick], datasets, models), {size: at.values[0] for size, at in probes.items()}


def _scores(rows: pd.DataFrame, datasets: Sequence[str], models: Sequence[str]) -> dict[int, Scores]:
    if rows.empty:
        return {}
    parts, part_codes = _coded(rows["metric"])
    samples, sample_codes = np.unique(rows["sample"].to_numpy(int), return_inverse=True)
    codes = (
        sample_codes,
        _positions(rows["dataset"], datasets),
        _positions(rows["model"], models),
        part_codes,
    )
    values = np.where((codes[1] >= 0) & (codes[2] >= 0), rows["score"].to_numpy(float), np.nan)
    dense = _dense(codes, (len(samples), len(datasets), len(models), len(parts)), values)
    return {
        int(sample): _combined(at_sample, parts)
        for sample, at_sample in zip(samples, dense, strict=True)
        if not np.isnan(at_sample).all()
    }


def _combined(values: Floats, parts: Sequence[str]) -> Scores:
    """From (datasets, models, parts)."""
    columns = pd.Index(parts, dtype=object)
    tables = [combine(pd.DataFrame(table, columns=columns)) for table in values]
    names = list(tables[0].columns)
    combined = np.stack([table.to_numpy(float).T for table in tables], axis=1)
    kept = sorted(np.flatnonzero(~np.isnan(combined).all(axis=(1, 2))), key=names.__getitem__)
    return Scores(tuple(names[index] for index in kept), combined[kept])
