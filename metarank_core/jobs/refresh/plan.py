"""Decide what a refresh has to do. Planning writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

from metarank_core.jobs.refresh.work import MetricReference, Work, kind_of
from metarank_core.metadb.checksummed import read_record
from metarank_core.metadb.commits import read_ledger
from metarank_core.metadb.keys import FAILURES, failure_path
from metarank_core.metadb.records import StoredFailure
from metarank_core.metadb.snapshots import DatasetEntry, Snapshot, current_snapshot
from metarank_core.metadb.store import Store
from metarank_core.metrics import available_metrics
from metarank_core.settings import Settings
from metarank_core.zoo.resolve import resolve_models
from metarank_core.zoo.spec import ModelSpec

# A worker keeps this many decoded pictures, or one dataset if that has more.
KEPT_PICTURES = 5_000
# Work that failed in the same way in this many refreshes waits, and twice as long after each further failure.
MAX_FAILURES = 3
FIRST_WAIT = timedelta(days=1)
MAX_DOUBLINGS = 5


@dataclass(frozen=True)
class RefreshPlan:
    snapshot: Snapshot
    work: list[Work]
    # Pairs that are done already.
    reused: int
    # Whether the snapshot will lack something even if no work is done: an earlier run's results, or a whole table.
    stale: bool
    # Pairs that a rollback took out.
    withdrawn: int = 0
    # Pairs that keep failing, and wait for a later refresh.
    postponed: int = 0


def plan_refresh(store: Store, settings: Settings, force: bool = False, datasets: Sequence[str] = ()) -> RefreshPlan:
    """The settings' models on the named datasets, or on all. With `force`, finished pairs are computed again.

    Pairs that keep failing are left for later, unless their datasets are named.
    With nothing to do this reads the snapshot alone, however many results there are.
    """
    snapshot = current_snapshot(store)
    catalogue = snapshot.catalogue
    chosen = {(catalogue.find(name) or catalogue.refuse(name, registered=True)).key for name in datasets}
    entries = [entry for entry in catalogue.active() if entry.key in chosen or not chosen]
    wanted = list(_all_work(entries, resolve_models(settings.models, device=settings.device), settings))
    if force:
        repeats = [work.model_copy(update={"repeat": f"after{snapshot.number}"}) for work in wanted]
        return RefreshPlan(snapshot, repeats, reused=0, stale=False)
    ledger = read_ledger(store, snapshot, {path for work in wanted for path in work.paths.values()})
    unfinished = _remaining(wanted, ledger.finished)
    remaining = _remaining(unfinished, ledger.withdrawn)
    failed = store.list(FAILURES) if remaining and not datasets else {}
    due = [
        work for work in remaining if failure_path(work.dataset.key, work.model) not in failed or _is_due(store, work)
    ]
    return RefreshPlan(
        snapshot,
        due,
        reused=_pairs(wanted) - _pairs(unfinished),
        stale=ledger.stale,
        withdrawn=_pairs(unfinished) - _pairs(remaining),
        postponed=_pairs(remaining) - _pairs(due),
    )


def _is_due(store: Store, work: Work) -> bool:
    failure = read_record(store, failure_path(work.dataset.key, work.model), StoredFailure)
    if failure is None or failure.conditions != work.conditions or len(failure.refreshes) < MAX_FAILURES:
        return True
    wait = FIRST_WAIT * 2 ** min(len(failure.refreshes) - MAX_FAILURES, MAX_DOUBLINGS)
    return work.planned >= failure.refreshes[-1] + wait


def _pairs(units: Sequence[Work]) -> int:
    return sum(work.model is not None for work in units)


def _all_work(datasets: Sequence[DatasetEntry], models: Sequence[ModelSpec], settings: Settings) -> Iterator[Work]:
    """Model by model within each group of datasets, so that a worker reuses both."""
    # Only a zeroed head's result is compared with the metrics.
    is_scored = any(recipe.head == "zeroed" for recipe in settings.chosen_recipes.values())
    metrics = tuple(MetricReference.to(metric) for metric in available_metrics().values() if is_scored)
    for group in _groups(datasets):
        descriptions = [
            Work(
                store=settings.store,
                outage_seconds=settings.outage_seconds,
                precision=settings.precision,
                device=settings.device,
                view=settings.view,
                dataset=entry,
                limits=(settings.pair_seconds, settings.pair_gigabytes),
            )
            for entry in group
        ]
        yield from descriptions
        for model in models:
            for work in descriptions:
                trainings = tuple(settings.trainings(work.dataset.sizes["train"]))
                yield work.model_copy(update={"model": model, "metrics": metrics, "trainings": trainings})


def _groups(datasets: Sequence[DatasetEntry]) -> list[list[DatasetEntry]]:
    groups: list[list[DatasetEntry]] = []
    room = 0
    for entry in datasets:
        pictures = sum(entry.sizes.values())
        if pictures > room:
            groups.append([])
            room = KEPT_PICTURES
        groups[-1].append(entry)
        room -= pictures
    return groups


def _remaining(wanted: Sequence[Work], done: frozenset[str]) -> list[Work]:
    remaining = []
    for work in wanted:
        missing = {kind for kind, path in work.paths.items() if path not in done}
        if missing:
            metrics = work.metrics if "scores" in missing else ()
            trainings = tuple(training for training in work.trainings if kind_of(training) in missing)
            remaining.append(work.model_copy(update={"metrics": metrics, "trainings": trainings}))
    return remaining
