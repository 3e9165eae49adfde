"""Every method's prediction for a dataset that was held out. Nothing here is given its accuracies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from metarank_core.metrics.frozen import Frozen
from metarank_core.samples import FIRST_SAMPLE, IMPORTED, nearest_sample
from metarank_core.selection.arrays import Floats, any_known, filled, positions
from metarank_core.selection.backtest import baselines
from metarank_core.selection.backtest.interaction import InteractionRanker
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history_arrays import Candidates, HistoryArrays
from metarank_core.selection.meta_space import vector_of
from metarank_core.selection.paper.method import MetricChoice, fit_metric_selector
from metarank_core.selection.rankers import Ranker
from metarank_core.selection.selector import Forecast, Selector

# Rankers that only the full back-test tries.
RIVALS: dict[str, type[Ranker]] = {"embedding_interaction": InteractionRanker}
# A larger zoo is hidden a share at a time, in this many turns.
MAX_HIDING_TURNS = 10


@dataclass(frozen=True)
class Pick:
    """A metric, and where the method has them, its estimates for all metrics (higher is better)."""

    metric: str
    estimates: dict[str, float] | None = None


@dataclass(frozen=True)
class Predictions:
    # With the scores that a recommendation would have computed. Arrays follow its order of models.
    candidates: Candidates
    # With the held-out pictures, and as if there were none. Empty if no frozen model was measured.
    forecasts: dict[str, Forecast]
    # By method: a score for each model.
    rankings: dict[str, Floats]
    # By method.
    picks: dict[str, Pick]
    # By scenario: (turns, models).
    scenarios: dict[str, Floats] = field(default_factory=dict)


def predict(
    training: HistoryArrays, selector: Selector, whole: Candidates, frozen: Mapping[str, Frozen], quick: bool
) -> Predictions:
    """`selector` was fitted on `training`. `whole` has the scores of every sample size, and `frozen` is by model."""
    size = nearest_sample(whole.scores, FIRST_SAMPLE) or IMPORTED
    probed = nearest_sample(whole.probes, FIRST_SAMPLE)
    candidates = replace(
        whole,
        scores={size: whole.scores[size]} if whole.scores else {},
        probes={probed: whole.probes[probed]} if probed else {},
    )
    # A recommendation does not run the models that are outclassed.
    skipped = selector.fused.outclassed(candidates, candidates.zoo.log_parameters)
    seen = replace(
        candidates,
        scores={n: replace(at, values=np.where(skipped, np.nan, at.values)) for n, at in candidates.scores.items()},
        probes={n: np.where(skipped, np.nan, at) for n, at in candidates.probes.items()},
    )
    rankings = {"fused": selector.fused.predict(seen), "static": filled(selector.static.predict(candidates), 0.5)}
    choice = selector.metarank.choose(candidates)
    picks = {"metarank": _pick_of(choice)} if choice else {}
    forecasts = {}
    if anchor := max(frozen, key=lambda name: rankings["fused"][whole.zoo.names.index(name)], default=None):
        given = {"as given": frozen[anchor], "test hidden": replace(frozen[anchor], held_out=np.nan)}
        forecasts = {name: selector.forecast(seen, anchor, each) for name, each in given.items()}
    if quick:
        return Predictions(candidates, forecasts, rankings, picks)

    rankings |= {name: rival.fit(training).predict(candidates) for name, rival in RIVALS.items()}
    if whole.probes.keys() != candidates.probes.keys() or skipped.any():
        rankings["fused_all_pictures"] = selector.fused.predict(whole)
    if whole.sample > size:
        rankings["metarank_all_pictures"] = selector.metarank.predict(whole)
    picks |= _rival_picks(training, selector, candidates, size) if choice else {}
    return Predictions(candidates, forecasts, rankings, picks, _scenarios(training, candidates))


def _pick_of(choice: MetricChoice) -> Pick:
    return Pick(choice.metric, {metric.name: -float(place) for place, metric in enumerate(choice.ranking)})


def _rival_picks(training: HistoryArrays, selector: Selector, candidates: Candidates, sample: int) -> dict[str, Pick]:
    paper = selector.metarank.by_sample.get(sample)
    if paper is None:
        return {}
    usable = any_known(candidates.scores[sample].of(paper.metrics), axis=1)
    metrics, utilities = np.compress(usable, paper.metrics).tolist(), paper.utilities[:, usable]
    rows = positions(paper.datasets, training.datasets.tolist())
    features = paper.space.standardised(training.meta_names, training.meta[rows])
    target = paper.space.standardised(paper.space.names, vector_of(candidates.meta_features, paper.space.names))
    picks = {
        "global_best": _best(metrics, baselines.global_best(utilities, paper.weights)),
        "isac": _best(metrics, baselines.isac(utilities, paper.weights, features, target)),
        "alors": _best(metrics, baselines.alors(utilities, paper.weights, features, target)),
    }
    branch = baselines.decision_tree(metrics, candidates.meta_features)
    picks["decision_tree"] = Pick(picks["global_best"].metric if branch is None else metrics[branch])
    if _has_any(candidates.meta_features, training.description(embedding=True)[0]):
        by_embedding = fit_metric_selector(training, sample, embedding=True)
        if by_embedding and (choice := by_embedding.choose(candidates, sample)):
            picks["metarank_task2vec"] = _pick_of(choice)
    return picks


def _has_any(meta_features: Mapping[str, float], names: Sequence[str]) -> bool:
    return bool(any_known(vector_of(meta_features, names), axis=0))


def _best(metrics: Sequence[str], estimates: Floats) -> Pick:
    return Pick(metrics[int(np.argmax(estimates))], dict(zip(metrics, estimates.tolist(), strict=True)))


def _scenarios(training: HistoryArrays, candidates: Candidates) -> dict[str, Floats]:
    """Refits without each model's scores and accuracies in turn."""
    names = candidates.zoo.names
    strangers = replace(candidates, zoo=replace(candidates.zoo, names=("",) * len(names)))
    turn_of = np.arange(len(names)) % MAX_HIDING_TURNS
    one_hidden, all_hidden = [], np.empty(len(names))
    for turn in np.unique(turn_of):
        hidden = turn_of == turn
        ranker = FusedRanker.fit(training.without_models(np.isin(training.zoo.names, np.compress(hidden, names))))
        one_hidden.append(ranker.predict(candidates))
        # Every model is presented as unknown, and is scored by the fit that has never seen it.
        scores = ranker.predict(strangers)
        all_hidden[hidden] = (scores - scores.mean())[hidden]
    nothing = training.only_datasets(np.zeros(len(training.datasets), dtype=bool))
    return {
        "hidden_model": np.array(one_hidden),
        "no_model_history": all_hidden[None],
        "empty_history": FusedRanker.fit(nothing).predict(strangers)[None],
    }
