"""MetaRank as published: retrieve a few metrics for a dataset, then rerank them by the orders they give."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from metarank_core.samples import FIRST_SAMPLE, IMPORTED, PROBE, nearest_sample
from metarank_core.selection.arrays import Floats, Indices, any_known, positions, tie_ranks
from metarank_core.selection.history_arrays import Candidates, HistoryArrays
from metarank_core.selection.meta_space import MetaSpace, fit_meta_space
from metarank_core.selection.paper import equations

# The paper's K.
RETRIEVED_METRICS = 5
# The fit is cubic in its (dataset, metric) rows. With more than this, it is made at one size only.
MAX_ROWS_AT_EVERY_SIZE = 2000


@dataclass(frozen=True)
class RankedMetric:
    name: str
    # From Eq. 8 if reranked, and from Eq. 3 otherwise.
    utility: float
    reranked: bool


@dataclass(frozen=True)
class Evidence:
    """What one past dataset adds to the chosen metric's predicted utility."""

    dataset: str
    name: str
    # Its weight in Eq. 3.
    weight: float
    # The sum of its terms in Eq. 8.
    contribution: float
    # The chosen metric's utility on it, or None if it was not scored there.
    utility: float | None
    # Its terms in Eq. 8, by metric.
    terms: dict[str, float]


@dataclass(frozen=True)
class MetricChoice:
    metric: str
    sample: int
    ranking: tuple[RankedMetric, ...]
    # The chosen metric's score for each model that has it.
    scores: dict[str, float]
    # The most similar dataset first.
    evidence: tuple[Evidence, ...]


@dataclass(frozen=True)
class MetricSelector:
    """The paper's method, fitted at one sample size. A row is a (dataset, metric) with a known utility."""

    sample: int
    datasets: tuple[str, ...]
    names: tuple[str, ...]
    metrics: tuple[str, ...]
    models: tuple[str, ...]
    space: MetaSpace
    # (datasets, meta-features)
    directions: Floats
    # (datasets,): the datasets of a family share a weight of 1.
    weights: Floats
    # (datasets, metrics)
    utilities: Floats
    # (rows, models). Ranks take far less room than the signs of all pairs.
    ranks: Floats
    ordered_pairs: Floats
    coefficients: Floats
    dataset_width: float
    order_width: float

    def similarities(self, meta_features: Mapping[str, float]) -> Floats:
        cosines = self.directions @ self.space.direction_of(meta_features)
        return equations.dataset_kernel(cosines, self.dataset_width)

    def retrieve(self, meta_features: Mapping[str, float]) -> list[str]:
        weights = equations.retrieval_weights(self.similarities(meta_features) * self.weights)
        best = np.argsort(-equations.retrieved_utilities(weights, self.utilities), kind="stable")
        return [self.metrics[metric] for metric in best[:RETRIEVED_METRICS]]

    def choose(self, candidates: Candidates, sample: int) -> MetricChoice | None:
        """None if the candidates have none of the history's metrics. One that they lack is passed over."""
        scores = candidates.scores[sample].of(self.metrics)
        similarities = self.similarities(candidates.meta_features)
        weights = equations.retrieval_weights(similarities * self.weights)
        retrieved = equations.retrieved_utilities(weights, self.utilities)
        best = np.argsort(-retrieved, kind="stable")
        usable = (~np.isnan(scores)).sum(axis=1) >= min(2, int(any_known(scores, axis=0).sum()))
        shortlisted = best[usable[best]][:RETRIEVED_METRICS]
        if not len(shortlisted):
            return None
        terms = self._terms(similarities, scores[shortlisted], candidates.zoo.names)
        reranked = np.full(len(self.metrics), np.nan)
        reranked[shortlisted] = terms.sum(axis=1)
        order = equations.complete_ranking(retrieved, reranked)
        chosen = order[0]
        predicted = np.where(np.isnan(reranked), retrieved, reranked)
        return MetricChoice(
            metric=self.metrics[chosen],
            sample=sample,
            ranking=tuple(
                RankedMetric(self.metrics[metric], float(predicted[metric]), bool(metric in shortlisted))
                for metric in order
            ),
            scores=_known(candidates.zoo.names, scores[chosen]),
            evidence=self._evidence(chosen, weights, terms[shortlisted == chosen][0]),
        )

    def _terms(self, similarities: Floats, scores: Floats, models: tuple[str, ...]) -> Floats:
        # A pair with a model that either side lacks has a zero sign, and drops out of the product.
        known = positions(models, self.models)
        signs = equations.pairwise_signs(scores[:, known >= 0])
        agreements = signs @ equations.pairwise_signs(self.ranks[:, known[known >= 0]]).T
        cosines = equations.order_cosines(agreements, _ordered_pairs(signs), self.ordered_pairs)
        orders = equations.order_kernel(cosines, self.order_width)
        return equations.expansion_terms(self.coefficients, similarities[_row_dataset(self.utilities)], orders)

    def _evidence(self, metric: int, weights: Floats, terms: Floats) -> tuple[Evidence, ...]:
        table = np.full(self.utilities.shape, np.nan)
        table[~np.isnan(self.utilities)] = terms
        return tuple(
            Evidence(
                dataset=self.datasets[dataset],
                name=self.names[dataset],
                weight=float(weights[dataset]),
                contribution=float(np.nansum(table[dataset])),
                utility=_known(self.metrics, self.utilities[dataset]).get(self.metrics[metric]),
                terms=_known(self.metrics, table[dataset]),
            )
            for dataset in np.argsort(-weights, kind="stable")
        )


@dataclass(frozen=True)
class PaperRanker:
    """Orders models by the metric that the paper's method chooses."""

    by_sample: dict[int, MetricSelector]

    @classmethod
    def fit(cls, history: HistoryArrays) -> Self:
        sizes: Iterable[int | None] = history.scores
        rows = sum(int(any_known(scores.values, axis=2).sum()) for scores in history.scores.values())
        if rows > MAX_ROWS_AT_EVERY_SIZE * len(history.scores):
            sizes = [nearest_sample(history.scores, sample) for sample in (IMPORTED, FIRST_SAMPLE)]
        fitted = (fit_metric_selector(history, size) for size in sizes if size is not None)
        return cls({each.sample: each for each in fitted if each})

    def at(self, sample: int) -> MetricSelector | None:
        size = nearest_sample(self.by_sample, sample)
        return None if size is None else self.by_sample[size]

    def choose(self, candidates: Candidates) -> MetricChoice | None:
        """None where the history has no utility for any of the candidates' metrics."""
        selector = self.at(candidates.sample)
        return selector.choose(candidates, candidates.sample) if selector and candidates.scores else None

    def predict(self, candidates: Candidates) -> Floats:
        choice = self.choose(candidates)
        return np.array([choice.scores.get(name, np.nan) if choice else np.nan for name in candidates.zoo.names])


def fit_metric_selector(history: HistoryArrays, sample: int, embedding: bool = False) -> MetricSelector | None:
    """None if no utility is known. With `embedding`, datasets are compared by their task embeddings."""
    utilities = history.utilities(sample)
    # The probe of several depths belongs to the fused ranker. The paper's metrics all score a model's usual outputs.
    metrics = any_known(utilities, axis=0) & (np.array(history.scores[sample].metrics) != PROBE)
    datasets = any_known(utilities[:, metrics], axis=1)
    if not datasets.any():
        return None
    history, utilities = history.only_datasets(datasets), utilities[datasets][:, metrics]
    rows, row_dataset = ~np.isnan(utilities), _row_dataset(utilities)
    weights = history.utility_weight

    description = history.description(embedding)
    space = fit_meta_space(*description, history.dataset_weight)
    directions = space.direction(*description)
    dataset_cosines = directions @ directions.T
    dataset_width = equations.bandwidth(dataset_cosines)

    ranks = tie_ranks(history.scores[sample].values[metrics].transpose(1, 0, 2)[rows])
    agreements = _agreements(ranks, row_dataset)
    ordered_pairs = agreements.diagonal().astype(float)
    order_cosines = equations.order_cosines(agreements, ordered_pairs, ordered_pairs)
    del agreements
    order_width = equations.bandwidth(order_cosines)

    gram = equations.product_kernel(
        equations.dataset_kernel(dataset_cosines, dataset_width),
        equations.order_kernel(order_cosines, order_width),
        row_dataset,
    )
    # The paper's ridge of 1/L, with L counting families. A row of half the weight has twice the ridge.
    ridge = 1 / (history.dataset_weight.sum() * weights[row_dataset])
    return MetricSelector(
        sample=sample,
        datasets=tuple(history.datasets),
        names=tuple(history.names),
        metrics=tuple(name for name, kept in zip(history.scores[sample].metrics, metrics, strict=True) if kept),
        models=history.zoo.names,
        space=space,
        directions=directions,
        weights=weights,
        utilities=utilities,
        ranks=ranks,
        ordered_pairs=ordered_pairs,
        coefficients=equations.ridge_coefficients(gram, utilities[rows], ridge),
        dataset_width=dataset_width,
        order_width=order_width,
    )


def _agreements(ranks: Floats, row_dataset: Indices) -> np.ndarray:
    """The products of all rows' pairwise signs. A row has signs only among its own dataset's models."""
    scored = np.zeros((row_dataset.max() + 1, ranks.shape[1]), dtype=bool)
    np.logical_or.at(scored, row_dataset, ~np.isnan(ranks))
    zoos, zoo_of = np.unique(scored, axis=0, return_inverse=True)
    if (zoos.sum(axis=1) ** 2).sum() >= ranks.shape[1] ** 2:
        signs = equations.pairwise_signs(ranks)
        return signs @ signs.T
    agreements = np.zeros((len(ranks), len(ranks)), dtype=np.float32)
    for number, zoo in enumerate(zoos):
        own, sharing = zoo_of[row_dataset] == number, (~np.isnan(ranks[:, zoo])).sum(axis=1) > 1
        ours, theirs = (equations.pairwise_signs(ranks[np.ix_(rows, zoo)]) for rows in (own, sharing))
        agreements[np.ix_(own, sharing)] = ours @ theirs.T
    return agreements


def _row_dataset(utilities: Floats) -> Indices:
    return np.nonzero(~np.isnan(utilities))[0]


def _ordered_pairs(signs: np.ndarray) -> Floats:
    return np.einsum("ij,ij->i", signs, signs).astype(float)


def _known(names: tuple[str, ...], values: Floats) -> dict[str, float]:
    return {name: value for name, value in zip(names, values.tolist(), strict=True) if value == value}
