"""Run the ranking on a dataset's images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from metarank_core.datasets import Dataset
from metarank_core.features.pool import ExtractorPool
from metarank_core.metadb.fit import fitted_selector, known_results
from metarank_core.metadb.selectors import Known
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.store import Store
from metarank_core.metrics.frozen import Measurement
from metarank_core.progress import Progress
from metarank_core.ranking.choices import larger_models
from metarank_core.ranking.forecast import trained_forecast
from metarank_core.ranking.ranking import Ranking
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.ranking.request import DEFAULT_BUDGET, Request
from metarank_core.ranking.result import TrainedForecast
from metarank_core.ranking.scoring import Scorer
from metarank_core.samples import FIRST_SAMPLE
from metarank_core.settings import Settings
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.shortlist import likely_better
from metarank_core.zoo.spec import ModelFacts, ModelSpec


@dataclass(frozen=True)
class Ranked:
    """The candidates once they are scored, and the top-ranked one once it is measured."""

    scorer: Scorer
    ranking: Ranking
    anchor: ModelFacts
    measurement: Measurement
    device: str
    # By identity: what fine-tuning reached on these very images. A caller may add to it.
    known: dict[str, Known]
    likely_better: list[str]
    trained: TrainedForecast | None

    def recommendation(self) -> Recommendation:
        found = self.ranking.recommendation(self.anchor, self.measurement, self.known, self.device)
        return found.model_copy(update={"likely_better": self.likely_better, "trained": self.trained})


def rank(
    store: Store,
    snapshot: Snapshot,
    dataset: Dataset,
    specs: Sequence[ModelSpec],
    latencies: Mapping[str, float],
    request: Request,
    settings: Settings,
    progress: Progress,
) -> Ranked:
    # Whatever can be refused is refused before the first write to the store.
    extractors = ExtractorPool(settings.precision, settings.device)
    scorer = Scorer(store, dataset, extractors, settings.view)
    progress("Reading pictures", 0, 1)
    scorer.sample(FIRST_SAMPLE)
    progress("Reading pictures", 1, 1)
    device = extractors.device_name

    fitted = fitted_selector(store, snapshot, settings)
    ranking = Ranking(scorer, specs, fitted, request, settings, latencies, progress)
    ranking.score()
    anchor, measurement = ranking.measure()
    key, known = known_results(fitted, dataset, scorer.signature(), ranking.recipe)
    if known:
        fitted = fitted_selector(store, snapshot, settings, without=key)
        ranking.unbiased_ranker = fitted.selector.fused
    newer = []
    if {spec.name for spec in specs} == default_zoo().keys():
        allowed = [spec for spec in specs if not request.limits.broken_by(spec, latencies.get(spec.name))]
        newer = likely_better(allowed, request.limits, settings.device)

    by_identity = {spec.identity: spec for spec in specs}
    scored = [by_identity[model.identity] for model in ranking.favourites()]
    larger = [spec for spec in larger_models(specs) if not (request.limits.broken_by(spec) or request.latency)]
    probes = {spec.identity: ranking.probes[spec.identity] for spec in scored}
    budget = request.budget if request.budget and not request.verify else DEFAULT_BUDGET
    trained = trained_forecast(
        budget, [*scored, *larger], probes, by_identity[anchor.identity], measurement, scorer, fitted, settings
    )
    return Ranked(scorer, ranking, anchor, measurement, device, known, newer, trained)
