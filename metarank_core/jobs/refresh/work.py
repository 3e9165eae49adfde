"""A unit of work as it is sent to a worker, and what comes back."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import Field

from metarank_core.keys import named_key
from metarank_core.metadb import keys
from metarank_core.metadb.checksummed import read_record, write_record
from metarank_core.metadb.records import Record, StoredFailure
from metarank_core.metadb.snapshots import DatasetEntry
from metarank_core.metadb.store import Store, StoreError
from metarank_core.metrics import Metric
from metarank_core.recipe import Training, View
from metarank_core.settings import Precision
from metarank_core.version import code_key
from metarank_core.zoo.spec import ModelSpec


class MetricReference(Record):
    """Enough for another process to load the same metric."""

    name: str
    version: int
    needs_logits: bool
    source: str | None

    @classmethod
    def to(cls, metric: Metric) -> Self:
        return cls(name=metric.name, version=metric.version, needs_logits=metric.needs_logits, source=metric.source)


class Work(Record):
    """A (model, dataset) pair to score and fine-tune or, without a model, a dataset to describe."""

    store: str
    outage_seconds: float
    precision: Precision
    device: str = "auto"
    view: View | Literal["auto"] = "auto"
    dataset: DatasetEntry
    model: ModelSpec | None = None
    # Each is left out when its result exists.
    metrics: tuple[MetricReference, ...] = ()
    trainings: tuple[Training, ...] = ()
    # Tells the results of a forced refresh from those that exist.
    repeat: str | None = None
    # When its refresh was planned, and its seconds and gigabytes: these tell whether a failure is a repeated one.
    planned: datetime = Field(default_factory=lambda: datetime.now(UTC))
    limits: tuple[float | None, ...] = ()

    @property
    def title(self) -> str:
        return f"{self.model.name} on {self.dataset.name}" if self.model else f"describe {self.dataset.name}"

    @property
    def conditions(self) -> str:
        """Changes with whatever could mend work that fails. Scores that were finished on the way do not count."""
        last = list(self.paths.values())[-1]
        return named_key(result=last, limits=self.limits, device=self.device, code=code_key())

    @property
    def paths(self) -> dict[str, str]:
        """Where each result of this work goes, by its kind."""
        key, model, paths = self.dataset.key, self.model, {}
        if model is None:
            paths["description"] = keys.description_path(key)
        if model and self.metrics:
            versions = {metric.name: metric.version for metric in self.metrics}
            paths["scores"] = keys.scores_path(key, model, versions, self.precision, self.view)
        if model:
            paths |= {kind_of(each): keys.accuracy_path(key, model, each, self.precision) for each in self.trainings}
        return {kind: keys.repeat_path(path, self.repeat) for kind, path in paths.items()} if self.repeat else paths


def kind_of(training: Training) -> str:
    return "accuracy" if training.recipe.head == "zeroed" else training.label


class WorkReport(Record):
    dataset: str
    model: str | None
    # The cause, if the work or a part of it failed.
    failure: str | None = None
    accuracy: float | None = None
    seconds: float = 0


def report_on(work: Work, failure: str | None, store: Store | None) -> WorkReport:
    """Also notes a failure in the store for `status` and the next plan, or clears an earlier one, if it can."""
    name, model = work.dataset.name, work.model.name if work.model else None
    path = keys.failure_path(work.dataset.key, work.model)
    with suppress(StoreError):
        if store and failure:
            last = read_record(store, path, StoredFailure)
            earlier = last.refreshes if last and (last.conditions, last.reason) == (work.conditions, failure) else ()
            refreshes = tuple(sorted({*earlier, work.planned}))
            noted = StoredFailure(
                dataset=name, model=model, reason=failure, conditions=work.conditions, refreshes=refreshes
            )
            write_record(store, path, noted)
        elif store:
            store.delete(path)
    return WorkReport(dataset=name, model=model, failure=failure)
