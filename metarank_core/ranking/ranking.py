"""Score the candidates, measure the favourite frozen, and forecast them all."""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pandas as pd

from metarank_core.errors import InputError, cause_of, listed
from metarank_core.metadb.selectors import Fitted, Known
from metarank_core.metadb.store import StoreError
from metarank_core.metrics.frozen import Measurement
from metarank_core.metrics.registry import available_metrics, builtin_metrics
from metarank_core.progress import Progress
from metarank_core.ranking import result
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.ranking.request import Request
from metarank_core.ranking.scoring import Advance
from metarank_core.recipe import View
from metarank_core.samples import FIRST_SAMPLE, PROBE, QUICK_PROBE, QUICK_SIDE, SAMPLE_SIZES
from metarank_core.selection import METHODS
from metarank_core.selection.fused.ranker import FusedRanker
from metarank_core.selection.history import Target
from metarank_core.selection.history_arrays import Candidates, candidates_of
from metarank_core.selection.selector import ModelForecast
from metarank_core.settings import Settings
from metarank_core.zoo.catalogue import prior
from metarank_core.zoo.spec import ModelFacts, ModelSpec

# With up to this many candidates, every one is scored.
ALWAYS_SCORED = 4
# Models without history are tried in the catalogue's order, until this many in a row fail to beat the best of them.
PATIENCE, MAX_STRANGERS = 3, 12
MAX_SUSPECTS = 24
SHOWN_EVIDENCE = 3


class FeatureSource(Protocol):
    """A dataset's pictures, or features that the user already has."""

    class_sizes: dict[str, int]
    held_out_split: str | None
    shortcomings: list[str]

    @property
    def view(self) -> View | None: ...
    def meta_features(self) -> dict[str, float]: ...
    def download_bytes(self, spec: Any) -> int: ...
    def rows_at(self, size: int) -> int: ...
    def scores(
        self, spec: Any, size: int, metrics: Sequence[str], advance: Advance = None, *, quick: bool = False
    ) -> dict[str, float]: ...
    def rows_to_measure(self, spec: Any) -> int: ...
    def measure(self, spec: Any, advance: Advance = None) -> Measurement: ...
    def row(self, number: int) -> tuple[str, str]: ...
    def health(self) -> result.Health: ...


class Ranking:
    """Call `score`, then `measure`, then `recommendation`. Models go by their identities in the history."""

    def __init__(
        self,
        source: FeatureSource,
        models: Sequence[ModelFacts],
        fitted: Fitted,
        request: Request,
        settings: Settings,
        latencies: Mapping[str, float],
        progress: Progress,
    ) -> None:
        self._source, self._fitted, self._request, self._progress = source, fitted, request, progress
        self._selector, self._objective, self._latencies = fitted.selector, settings.objective, latencies
        self.recipe = settings.training(sum(source.class_sizes.values())).label
        self._size = SAMPLE_SIZES[-1] if request.all_pictures or request.method not in METHODS else FIRST_SAMPLE
        # A metric that gives the order is computed as published. Features that were given have no other resolution.
        self._is_quick = request.method in ("fused", "static") and source.view is not None
        self._models = {model.identity: model for model in models}
        self._over = {
            identity: broken
            for identity, model in self._models.items()
            if (broken := request.limits.broken_by(model, latencies.get(model.name)))
        }
        self._meta_features: dict[str, float] = {}
        self._scores: dict[str, dict[str, float]] = {}
        self._failed: list[result.Failure] = []
        # It gives the order where this dataset has results, which it must not have learnt from.
        self.unbiased_ranker = fitted.selector.fused

    def score(self) -> None:
        """On a small sample of the training pictures, which alone decide the order."""
        self._meta_features = self._source.meta_features()
        metrics = self._metrics()
        rows = self._source.rows_at(self._size) * (1 if self._is_quick else 2)
        planned = self._worth_scoring()
        if megabytes := round(sum(self._source.download_bytes(self._models[each]) for each in planned) / 1e6):
            self._progress(f"Up to {megabytes:,} MB of weights will be downloaded", 0, 1)
        advance, tried = self._bar("Scoring the models", rows * len(planned)), 0
        while identity := next((each for each in planned if each not in self._scores), None):
            try:
                self._scores[identity] = self._scored(self._models[identity], metrics, advance)
            except StoreError:
                raise
            except Exception as error:
                self._fail(identity, error)
            advance(0, (tried := tried + 1) * rows)
            planned = self._worth_scoring()
        advance(0, sys.maxsize)

    def favourites(self) -> list[ModelFacts]:
        """The scored models within the limits, best first by the fused ranker."""
        if not (allowed := self._scores.keys() - self._over.keys()):
            causes = " ".join(f"{failure.name}: {failure.reason}" for failure in self._failed)
            raise InputError(f"No model{' within the limits' if self._over else ''} could be run. {causes}")
        return [self._models[each] for each in self._fused_order(self.unbiased_ranker) if each in allowed]

    @property
    def probes(self) -> dict[str, float]:
        """The quick probe of each model that was scored."""
        return {identity: scores[QUICK_PROBE] for identity, scores in self._scores.items()}

    def measure(self) -> tuple[ModelFacts, Measurement]:
        """The favourite as a frozen model: on more pictures, and on held-out ones where there are any."""
        while True:
            model = self.favourites()[0]
            advance = self._bar(f"Measuring {model.name}", rows := self._source.rows_to_measure(model))
            try:
                measurement = self._source.measure(model, advance)
            except StoreError:
                raise
            except Exception as error:
                self._fail(model.identity, error)
            else:
                advance(0, rows)
                return model, measurement

    def recommendation(
        self, anchor: ModelFacts, measurement: Measurement, known: Mapping[str, Known], device: str | None
    ) -> Recommendation:
        """`known` holds the results of models that were fine-tuned on this very dataset, with this recipe."""
        objective, summary = self._objective, measurement.summary(self._objective)
        measured = {identity: each.test for identity, each in known.items()}
        allowed = self._candidates(self._scores.keys() - self._over.keys())
        forecast, whole = (
            self._selector.forecast(candidates, anchor.identity, summary, measured, self._request.method)
            for candidates in (allowed, self._candidates(self._models))
        )
        chances, front = {each.model: each.chance_best for each in forecast.models}, self._front(whole.models)
        rows = [self._row(each, chances.get(each.model, 0), each.model in front) for each in whole.models]
        if known and forecast.method == "fused":
            order = self._order_without_test_results(known)
            rows.sort(key=lambda row: order.index(row.name))
        within, over = ([row for row in rows if bool(row.over_limit) == side] for side in (False, True))
        figure, health = measurement.figure(objective), self._source.health()
        return Recommendation(
            dataset=health.name,
            method=forecast.method,
            models=within,
            over_limits=over,
            limits=self._request.limits,
            given_up=round(max(0, *(row.expected_accuracy - within[0].expected_accuracy for row in over)), 2)
            if over
            else None,
            shortlist=[self._models[identity].name for identity in forecast.shortlist],
            tied=forecast.tied,
            objective=objective,
            recipe=self.recipe,
            baseline=round(summary.baseline, 2),
            beats_guessing=measurement.beats_guessing,
            frozen=result.FrozenModel(
                model=anchor.name,
                accuracy=round(figure.value, 2),
                low=round(figure.low, 2),
                high=round(figure.high, 2),
                judged_on=(measurement.held_out and self._source.held_out_split) or "train",
                judged_pictures=measurement.held_out_pictures or measurement.pictures,
                training_pictures=measurement.pictures,
                classes=measurement.classes,
                left_out_accuracy=round(measurement.left_out[objective].value, 2),
                held_out_differs=measurement.held_out_differs(objective),
                learning_curve={pictures: round(at[objective].value, 2) for pictures, at in measurement.curve.items()},
            ),
            mislabelled=[
                result.Suspect(path=path, label=label, looks_like=name, confidence=round(confidence, 3))
                for row, name, confidence in measurement.suspects[:MAX_SUSPECTS]
                for path, label in [self._source.row(row)]
            ],
            view=self._source.view,
            device=device,
            unfamiliar=self._unfamiliar(measurement),
            metarank=self._metric_choice(allowed),
            failed=self._failed,
            notes=[*dict.fromkeys(self._source.shortcomings), *self._notes(forecast.method)],
            incomplete=bool(self._source.shortcomings or self._failed),
            health=health,
            snapshot=self._fitted.snapshot,
            selector=self._fitted.key,
        )

    def _fused_order(self, ranker: FusedRanker) -> list[str]:
        """All the identities, best first."""
        candidates = self._candidates(self._models)
        order = np.argsort(-ranker.predict(candidates), kind="stable")
        return [candidates.zoo.names[model] for model in order]

    def _order_without_test_results(self, known: Mapping[str, Known]) -> list[str]:
        """The names in the fused ranker's order. Models with a validation result share their places by that."""
        order = self._fused_order(self.unbiased_ranker)
        validation = {each: found for each in order if each in known and (found := known[each].validation) is not None}
        best_first = iter(sorted(validation, key=lambda each: -validation[each]))
        return [self._models[next(best_first) if each in validation else each].name for each in order]

    def _scored(self, model: ModelFacts, metrics: Sequence[str], advance: Advance) -> dict[str, float]:
        scores = self._source.scores(model, self._size, metrics, advance, quick=self._is_quick)
        quick = scores if self._is_quick else self._source.scores(model, self._size, [PROBE], advance, quick=True)
        return scores | {QUICK_PROBE: quick[PROBE]}

    def _worth_scoring(self) -> list[str]:
        """In order. Of many candidates, those that can neither win nor reach the cost front are left out."""
        thorough = self._request.all_pictures or self._request.method != "fused" or self._source.view is None
        if thorough or len(self._models) <= ALWAYS_SCORED:
            return list(self._models)
        candidates = self._candidates(self._models)
        names, ranker = candidates.zoo.names, self._selector.fused
        costs = np.array([self._cost(name) or np.nan for name in names])
        # A model that the limits rule out outclasses none that they allow.
        allowed = np.where(np.isin(names, list(self._over)), np.nan, costs)
        outclassed = np.where(
            np.isnan(allowed), ranker.outclassed(candidates, costs), ranker.outclassed(candidates, allowed)
        )

        promise = {
            name: found.mean
            for name, spec in self._models.items()
            if name not in ranker.models and isinstance(spec, ModelSpec) and (found := prior(spec))
        }
        strangers = sorted((name for name in promise if name not in self._over), key=lambda name: -promise[name])
        scores = dict(zip(names, ranker.predict(candidates), strict=True))
        best = max((name for name in strangers if name in self._scores), key=scores.__getitem__, default=None)
        reach = min(
            strangers.index(best) + 1 + PATIENCE if best else PATIENCE + 1, max(MAX_STRANGERS - len(self._failed), 0)
        )
        skipped = {*np.compress(outclassed, names).tolist(), *promise}
        return [*(name for name in self._models if name not in skipped), *strangers[:reach]]

    def _bar(self, stage: str, total: int) -> Any:
        done = 0

        def advance(pictures: int, reached: int = 0) -> None:
            nonlocal done
            done = min(max(done + pictures, reached), total)
            self._progress(stage, done, total)

        advance(0)
        return advance

    def _fail(self, identity: str, error: Exception) -> None:
        self._failed.append(result.Failure(name=self._models.pop(identity).name, reason=cause_of(error)))
        self._scores.pop(identity, None)

    def _metrics(self) -> list[str]:
        """The fused ranker's probe, those that the paper's method retrieves, and the one that was asked for."""
        paper, method = self._selector.metarank.at(self._size), self._request.method
        needed = {PROBE, *(paper.retrieve(self._meta_features) if paper else ()), *({method} - set(METHODS))}
        known = builtin_metrics() if builtin_metrics().keys() >= needed else available_metrics()
        for name in sorted(needed - known.keys()):
            self._source.shortcomings.append(f"The history has the metric {name}, which is not installed here.")
        return sorted(needed & known.keys())

    def _candidates(self, identities: Collection[str]) -> Candidates:
        rows = [(each, self._size, *part) for each in identities for part in self._scores.get(each, {}).items()]
        facts = [self._models[each].model_dump(include={"pretraining", "parameters"}) for each in identities]
        scores = pd.DataFrame(rows, columns=["model", "sample", "metric", "score"])
        models = pd.DataFrame(facts, index=list(identities)).astype({"parameters": float})
        return candidates_of(Target(self._meta_features, scores, models, self.recipe))

    def _cost(self, identity: str) -> float:
        model = self._models[identity]
        return self._latencies.get(model.name) or model.parameters or 0

    def _front(self, forecasts: Sequence[ModelForecast]) -> set[str]:
        front, best = set(), -1.0
        for each in sorted(forecasts, key=lambda each: (self._cost(each.model), -each.expected_accuracy)):
            if each.model in self._scores and self._cost(each.model) and each.expected_accuracy > best:
                front.add(each.model)
                best = each.expected_accuracy
        return front

    def _row(self, forecast: ModelForecast, chance_best: float, on_front: bool) -> result.RankedModel:
        model = self._models[forecast.model]
        return result.RankedModel(
            name=model.name,
            expected_accuracy=round(forecast.expected_accuracy, 2),
            low=round(forecast.low, 2),
            high=round(forecast.high, 2),
            chance_best=round(chance_best, 3),
            measured=forecast.measured,
            score=forecast.score,
            history=forecast.history,
            pictures=self._source.rows_at(self._size) if forecast.model in self._scores else 0,
            parameters=model.parameters,
            latency_ms=self._latencies.get(model.name),
            licence=model.licence,
            on_front=on_front,
            over_limit=self._over.get(forecast.model),
        )

    def _unfamiliar(self, measurement: Measurement) -> str | None:
        classes = sum(size > 1 for size in self._source.class_sizes.values())
        if measurement.classes > 0.9 * classes:
            return None
        return (
            f"The frozen model was measured among {measurement.classes:,} of the {classes:,} classes, which is an "
            "easier task. The expected figures allow for that, but they are rough."
        )

    def _notes(self, method: str) -> list[str]:
        run = (self._models[identity] for identity in self._scores)
        notes = [note for model in run if isinstance(model, ModelSpec) for note in model.notes]
        if method != self._request.method:
            notes.append(f"The history gives {self._request.method} nothing to go by, so the order is the usual one.")
        if not self._selector.families:
            notes.append("There is no history, so what fine-tuning adds is a general assumption.")
        elif self.recipe not in self._selector.gain_left_out.recipes:
            notes.append(f"The history has no result for the recipe {self.recipe!r}, so the ranges are wide.")
        return notes

    def _metric_choice(self, candidates: Candidates) -> result.MetricChoice:
        choice = self._selector.metarank.choose(candidates)
        if choice is None:
            return result.MetricChoice(reason="No metric was chosen, since the history has no comparable scores.")
        utilities = {metric.name: round(metric.utility, 4) for metric in choice.ranking}
        similar = [past.name for past in choice.evidence if past.utility is not None][:SHOWN_EVIDENCE]
        reason = f"would order the models by {choice.metric}, going by past datasets such as {listed(similar)}."
        return result.MetricChoice(
            metric=choice.metric,
            metrics=list(utilities),
            utilities=utilities,
            scores={self._models[identity].name: score for identity, score in choice.scores.items()},
            evidence=[result.PastDataset.model_validate(past, from_attributes=True) for past in choice.evidence],
            approximate=self._is_quick,
            reason=f"An approximation of the MetaRank paper's method, on scores at {QUICK_SIDE} pixels, {reason} "
            "--method metarank runs the full method."
            if self._is_quick
            else f"The MetaRank paper's method {reason}",
        )
