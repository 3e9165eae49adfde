"""The main job. An answer that the store has is returned without importing a numerical library."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from metarank_core.datasets import Dataset, ReadOptions, open_dataset
from metarank_core.errors import InputError
from metarank_core.features.latency import latencies_of
from metarank_core.jobs.recommend.request import Request
from metarank_core.jobs.recommend.result import Recommendation
from metarank_core.metadb.checksummed import read_record, write_record
from metarank_core.metadb.keys import answer_path
from metarank_core.metadb.snapshots import Snapshot, answering_snapshot, current_snapshot
from metarank_core.metadb.starter import starter_key
from metarank_core.metadb.store import Store
from metarank_core.progress import Progress, silent
from metarank_core.samples import FIRST_SAMPLE
from metarank_core.selection import METHODS
from metarank_core.settings import Settings, load_settings
from metarank_core.version import code_key
from metarank_core.zoo.hub import WEIGHT_FILES, cached_file, repository_of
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
    **settings: Any,
) -> Recommendation:
    """Rank pretrained models by the accuracy that fine-tuning them on `data` should reach.

    `data` is a path, a URL, the name of a registered dataset, or `Features`. `verify` really fine-tunes that many of
    the best, within `budget` seconds, and saves the winner in `output`. Any setting, such as `store`, `starter`,
    `objective` or `steps`, can be given by name. Raises `InputError` for input that cannot be used.
    """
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
        return answer(store, history, dataset, specs, request, chosen, progress)


def answer(
    store: Store,
    snapshot: Snapshot,
    dataset: Dataset,
    specs: Sequence[ModelSpec],
    request: Request,
    settings: Settings,
    progress: Progress = silent,
) -> Recommendation:
    """The stored answer to this very question, or else a new one."""
    latencies = latencies_of(specs, settings.device, progress) if request.latency else {}
    request.limits.check(specs, latencies)
    chosen = settings.model_dump(
        mode="json", include={"precision", "device", "objective", "view", "recipe", "recipes", "steps"}
    )

    def path() -> str:
        return answer_path(
            dataset=(dataset.name, dataset.index_key, dataset.layout, dataset.skipped, dataset.warnings),
            models=[(spec.model_dump(), revision_on_disk(spec)) for spec in specs],
            request=(request.model_dump(mode="json"), latencies, chosen),
            history=(snapshot.tables, settings.starter and starter_key()),
            code=code_key(),
        )

    result = None if request.verify else read_record(store, path(), Recommendation)
    if result is None:
        result = _for_pictures(store, snapshot, dataset, specs, latencies, request, settings, progress)
        # A metric of the user's may be edited, which the path would not see.
        if not (request.verify or result.incomplete) and request.method in METHODS:
            write_record(store, path(), result)
    return result.model_copy(update={"snapshot": snapshot.number})


def open_data(store: Store, data: Any, options: ReadOptions | None = None, classes: Sequence[str] = ()) -> Dataset:
    """What `open_dataset` takes or, where there is no such path, the name of a registered dataset."""
    is_name = isinstance(data, str | Path) and "://" not in str(data) and not os.path.lexists(Path(data).expanduser())
    if is_name and (entry := current_snapshot(store).catalogue.find(str(data))):
        from metarank_core.jobs.history.register import open_registered

        return open_registered(store, entry)
    return open_dataset(data, options or ReadOptions(), classes)


def revision_on_disk(spec: ModelSpec) -> str | None:
    published = repository_of(spec)
    file = published and cached_file(published[0], WEIGHT_FILES)
    return file.parent.name if file else None


def _for_pictures(
    store: Store,
    snapshot: Snapshot,
    dataset: Dataset,
    specs: Sequence[ModelSpec],
    latencies: Mapping[str, float],
    request: Request,
    settings: Settings,
    progress: Progress,
) -> Recommendation:
    from metarank_core.features.pool import ExtractorPool
    from metarank_core.jobs.history.fit import fitted_selector, known_accuracies
    from metarank_core.jobs.recommend.ranking import Ranking
    from metarank_core.jobs.recommend.scoring import Scorer
    from metarank_core.zoo.shortlist import likely_better

    # Whatever can be refused is refused before the first write to the store.
    extractors = ExtractorPool(settings.precision, settings.device)
    scorer = Scorer(store, dataset, extractors, settings.view)
    progress("Reading pictures", 0, 1)
    scorer.sample(FIRST_SAMPLE)
    progress("Reading pictures", 1, 1)
    device = extractors.device_name
    verifier = None
    if request.verify:
        from metarank_core.jobs.train.verify import Verifier

        verifier = Verifier(store, scorer, settings, progress)

    fitted = fitted_selector(store, snapshot, settings)
    ranking = Ranking(scorer, specs, fitted, request, settings, latencies, progress)
    ranking.score()
    anchor, measurement = ranking.measure()
    known = known_accuracies(fitted, dataset, scorer.signature(), ranking.recipe)
    result = ranking.recommendation(anchor, measurement, known, device)
    if {spec.name for spec in specs} == default_zoo().keys():
        allowed = [default_zoo()[model.name] for model in result.models]
        result = result.model_copy(update={"likely_better": likely_better(allowed, request.limits, settings.device)})
    if verifier is None:
        return result

    by_name = {spec.name: spec for spec in specs}
    verification = verifier.verify(
        [by_name[model.name] for model in result.models[: request.verify]], request.budget, request.output
    )
    complete = (run for run in verification.runs if run.status == "complete")
    known |= {by_name[run.name].identity: run.accuracy for run in complete if run.accuracy is not None}
    result = ranking.recommendation(anchor, measurement, known, device)
    # The winner was chosen on validation pictures, so it may not have the best figure on the test split.
    models = sorted(result.models, key=lambda model: model.name != verification.winner)
    return result.model_copy(update={"models": models, "verification": verification})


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
    from metarank_core.jobs.history.fit import fitted_selector
    from metarank_core.jobs.recommend.features import ArraySource
    from metarank_core.jobs.recommend.ranking import Ranking

    if models or request.verify or request.latency:
        raise InputError("Features name their own models, which can be neither timed nor fine-tuned.")
    source = ArraySource(given)
    facts = [default_zoo().get(name) or ModelFacts(name=name, identity=name) for name in given.features]
    request.limits.check(facts, {})
    ranking = Ranking(source, facts, fitted_selector(store, snapshot, settings), request, settings, {}, progress)
    ranking.score()
    result = ranking.recommendation(*ranking.measure(), measured={}, device=None)
    return result.model_copy(update={"snapshot": snapshot.number})
