"""Everything that is learnt from a history, and what it says about a new dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Self

import numpy as np

from metarank_core.errors import InputError
from metarank_core.metrics.frozen import Frozen
from metarank_core.selection import METHODS
from metarank_core.selection.arrays import Floats, filled, positions, take, tie_ranks
from metarank_core.selection.fused.forecast import Gain, accuracies, shortlist
from metarank_core.selection.fused.ranker import FusedRanker, at_chance
from metarank_core.selection.history_arrays import Candidates, HistoryArrays
from metarank_core.selection.paper.method import PaperRanker
from metarank_core.selection.rankers import Ranker, StaticRanker


@dataclass(frozen=True)
class ModelForecast:
    model: str
    # In percent, with a 90% range. Both ends are the accuracy itself where that was measured.
    expected_accuracy: float
    low: float
    high: float
    chance_best: float
    # The number of dataset families that the model was fine-tuned on.
    history: int
    # The value that orders the list, or None if the method has none for this model.
    score: float | None
    measured: bool


@dataclass(frozen=True)
class Forecast:
    # Best first.
    models: tuple[ModelForecast, ...]
    # The method that gave the order: the one asked for, or "fused" if that one could not.
    method: str
    # The fewest models whose chances of being the best add up to 90%.
    shortlist: tuple[str, ...]
    # Whether the method scores all models alike, so that their order means nothing.
    tied: bool


@dataclass(frozen=True)
class Selector:
    fused: FusedRanker
    metarank: PaperRanker
    static: StaticRanker
    gain_held_out: Gain
    gain_left_out: Gain
    # The number of dataset families in the history, and for each of the fused ranker's models.
    families: int
    experience: Floats

    @classmethod
    def fit(cls, history: HistoryArrays) -> Self:
        family = history.families[history.study_dataset]
        return cls(
            fused=FusedRanker.fit(history),
            metarank=PaperRanker.fit(history),
            static=StaticRanker.fit(history),
            gain_held_out=Gain.fit(history, held_out=True),
            gain_left_out=Gain.fit(history, held_out=False),
            families=len(set(family)),
            experience=np.array([len(set(family[tried])) for tried in history.run_weight.T > 0], dtype=float),
        )

    def forecast(
        self,
        candidates: Candidates,
        anchor: str,
        frozen: Frozen,
        measured: Mapping[str, float] = MappingProxyType({}),
        method: str = "fused",
    ) -> Forecast:
        """`frozen` is the measurement of the model `anchor`. It sets the level of the figures, and never the order.

        `measured` holds accuracies that are known for this very dataset. `method` is one of METHODS or a metric.
        """
        names = candidates.zoo.names
        known = np.array([measured.get(name, np.nan) for name in names], dtype=float)
        gain = self.gain_left_out if np.isnan(frozen.held_out) else self.gain_held_out
        level = gain.predict(frozen, anchor, candidates.recipe)
        fused, variances = self.fused.predict(candidates), self.fused.variances(candidates)
        found = accuracies(level, names.index(anchor), fused, variances, frozen.baseline, known)

        scores = self._scores(candidates, method)
        if method == "fused" or np.isnan(scores).all():
            method, scores = "fused", found.expected
        by_forecast = tie_ranks(np.exp(found.logits))
        ranks = by_forecast if method == "fused" else np.where(at_chance(candidates), -2, filled(tie_ranks(scores), -1))
        order = np.lexsort((-by_forecast, -found.expected, -ranks))
        experience = take(self.experience, positions(names, self.fused.models), axis=0, fill=0)
        listed = shortlist(found.chance_best)
        return Forecast(
            models=tuple(
                ModelForecast(
                    model=names[model],
                    expected_accuracy=float(found.expected[model]),
                    low=float(found.low[model]),
                    high=float(found.high[model]),
                    chance_best=float(found.chance_best[model]),
                    history=int(experience[model]),
                    score=None if np.isnan(scores[model]) else float(scores[model]),
                    measured=not np.isnan(known[model]),
                )
                for model in order
            ),
            method=method,
            shortlist=tuple(names[model] for model in order if listed[model]),
            tied=len(names) > 1 and bool((ranks == ranks[0]).all()),
        )

    def _scores(self, candidates: Candidates, method: str) -> Floats:
        if method in METHODS:
            ranker: Ranker = getattr(self, method)
            return ranker.predict(candidates)
        scored = candidates.scores.get(candidates.sample)
        if scored is None or method not in scored.metrics:
            raise InputError(
                f"No model has a score for {method!r}. The method must be {', '.join(METHODS)} "
                "or a metric that these models can have."
            )
        return scored.of([method])[0]
