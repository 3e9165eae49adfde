"""Recommend models, and verify the best of them if asked."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metarank_core.datasets import Dataset, ReadOptions
from metarank_core.errors import InputError
from metarank_core.metadb.opening import open_data
from metarank_core.metadb.snapshots import Snapshot, answering_snapshot
from metarank_core.metadb.store import Store
from metarank_core.progress import Progress, silent
from metarank_core.ranking.answer import answer, checked_latencies
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.ranking.request import Request
from metarank_core.settings import Settings, load_settings
from metarank_core.trials.clock import Clock
from metarank_core.zoo.resolve import Models, default_zoo, resolve_models
from metarank_core.zoo.spec import ModelFacts, ModelSpec

if TYPE_CHECKING:
    from metarank_core.jobs.recommend.features import Features


def recommend(
    data: str | Path | Features,
    models: Models | None = None,
    *,
    method: str = "fused",
    max_parameters: float | None = None,
    max_latency_ms: float | None = None,
    licences: str | Sequence[str] = (),
    latency: bool = False,
    all_pictures: bool = False,
    verify: int = 0,
    budget: float | None = None,
    output: str | Path | None = None,
    snapshot: int | None = None,
    options: ReadOptions | None = None,
    progress: Progress = silent,
    started: float | None = None,
    **settings: Any,
) -> Recommendation:
    """Rank pretrained models by the accuracy that fine-tuning them on `data` should reach.

    `data` is a path, a URL, the name of a registered dataset, or `Features`. `verify` really fine-tunes that many of
    the best, within `budget` seconds of the call or of `started`, and saves the winner in `output`. Without `verify`,
    `budget` is that of the `train` run whose result is forecast. Any setting, such as `store`, `starter`, `objective`
    or `steps`, can be given by name. Raises `InputError` for input that cannot be used.
    """
    clock = Clock(budget or math.inf, started or time.monotonic())
    limits = {"max_parameters": max_parameters, "max_latency_ms": max_latency_ms, "licences": licences}
    request = Request.of(
        method=method,
        limits=limits,
        latency=latency or bool(max_latency_ms),
        all_pictures=all_pictures,
        verify=verify,
        budget=budget,
        output=output,
    )
    chosen = load_settings(**settings)
    store = Store(chosen.store)
    history = answering_snapshot(store, snapshot)
    if not isinstance(data, str | Path):
        from metarank_core.jobs.recommend.features import Features

        if isinstance(data, Features):
            return _for_features(store, history, data, models, request, chosen, progress)
    with open_data(store, data, options) as dataset:
        specs = resolve_models(models or chosen.models, request.limits, device=chosen.device)
        if not request.verify:
            return answer(store, history, dataset, specs, request, chosen, progress)
        return _verified(store, history, dataset, specs, request, chosen, clock, progress)


def _verified(
    store: Store,
    snapshot: Snapshot,
    dataset: Dataset,
    specs: Sequence[ModelSpec],
    request: Request,
    settings: Settings,
    clock: Clock,
    progress: Progress,
) -> Recommendation:
    from metarank_core.jobs.recommend.verify import Verifier
    from metarank_core.ranking.ranked import rank

    latencies = checked_latencies(specs, request, settings, progress)
    ranked = rank(store, snapshot, dataset, specs, latencies, request, settings, progress)
    by_name = {spec.name: spec for spec in specs}
    best = [by_name[model.name] for model in ranked.recommendation().models[: request.verify]]
    verifier = Verifier(store, ranked.scorer, settings, clock, progress)
    verification = verifier.verify(best, request.output)
    ranked.known.update(verifier.results)
    result = ranked.recommendation()
    models = sorted(result.models, key=lambda model: model.name != verification.winner)
    return result.model_copy(update={"models": models, "verification": verification, "snapshot": snapshot.number})


def _for_features(
    store: Store,
    snapshot: Snapshot,
    given: Features,
    models: Models | None,
    request: Request,
    settings: Settings,
    progress: Progress,
) -> Recommendation:
    """A model is known to the history by the name that its features are given under."""
    from metarank_core.jobs.recommend.features import ArraySource
    from metarank_core.metadb.fit import fitted_selector
    from metarank_core.ranking.ranking import Ranking

    if models or request.verify or request.latency:
        raise InputError("Features name their own models, which can be neither timed nor fine-tuned.")
    source = ArraySource(given)
    facts = [default_zoo().get(name) or ModelFacts(name=name, identity=name) for name in given.features]
    request.limits.check(facts, {})
    ranking = Ranking(source, facts, fitted_selector(store, snapshot, settings), request, settings, {}, progress)
    ranking.score()
    result = ranking.recommendation(*ranking.measure(), known={}, device=None)
    return result.model_copy(update={"snapshot": snapshot.number})
