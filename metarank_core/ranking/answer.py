"""A recommendation. One that the store has is returned without importing a numerical library."""

from collections.abc import Sequence

from metarank_core.datasets import Dataset
from metarank_core.features.latency import latencies_of
from metarank_core.metadb.checksummed import read_record, write_record
from metarank_core.metadb.keys import answer_path
from metarank_core.metadb.snapshots import Snapshot
from metarank_core.metadb.starter import starter_key
from metarank_core.metadb.store import Store
from metarank_core.progress import Progress, silent
from metarank_core.ranking.recommendation import Recommendation
from metarank_core.ranking.request import Request
from metarank_core.selection import METHODS
from metarank_core.settings import Settings
from metarank_core.version import code_key
from metarank_core.zoo.hub import WEIGHT_FILES, cached_file, repository_of
from metarank_core.zoo.spec import ModelSpec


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
    latencies = checked_latencies(specs, request, settings, progress)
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

    result = read_record(store, path(), Recommendation)
    if result is None:
        from metarank_core.ranking.ranked import rank

        result = rank(store, snapshot, dataset, specs, latencies, request, settings, progress).recommendation()
        # A metric of the user's may be edited, which the path would not see.
        if not result.incomplete and request.method in METHODS:
            write_record(store, path(), result)
    return result.model_copy(update={"snapshot": snapshot.number})


def revision_on_disk(spec: ModelSpec) -> str | None:
    published = repository_of(spec)
    file = published and cached_file(published[0], WEIGHT_FILES)
    return file.parent.name if file else None


def checked_latencies(
    specs: Sequence[ModelSpec], request: Request, settings: Settings, progress: Progress
) -> dict[str, float]:
    """By name, if they are asked for. Refuses limits that no model meets."""
    latencies = latencies_of(specs, settings.device, progress) if request.latency else {}
    request.limits.check(specs, latencies)
    return latencies
