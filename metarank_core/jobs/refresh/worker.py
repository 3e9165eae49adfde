"""Do one unit of a refresh. A process keeps its models and decoded datasets for the next."""

import logging
import time
from collections.abc import Callable
from functools import cache, partial

from metarank_core.datasets.packs import DamagedPack
from metarank_core.datasets.splitting import training_splits
from metarank_core.errors import cause_of
from metarank_core.features.pool import ExtractorPool
from metarank_core.finetune.data import TrainerCache
from metarank_core.finetune.run import Run
from metarank_core.jobs.refresh.plan import KEPT_PICTURES
from metarank_core.jobs.refresh.work import Work, WorkReport, kind_of, report_on
from metarank_core.metadb.checksummed import read_arrays, read_result, write_arrays, write_result
from metarank_core.metadb.keys import CHECKPOINTS, checkpoint_path, is_cache
from metarank_core.metadb.records import Accuracy, Result, StoredTrial
from metarank_core.metadb.register import forget_download, open_registered
from metarank_core.metadb.store import Store
from metarank_core.metadb.weights import with_shared_weights
from metarank_core.metrics import load_metric
from metarank_core.ranking.records import scores_record, scoring_provenance
from metarank_core.ranking.scoring import Scorer
from metarank_core.recipe import Objective
from metarank_core.settings import Precision
from metarank_core.trials.data import TrialData
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.opening import side_for
from metarank_core.trials.records import tested_record
from metarank_core.trials.running import run_trial
from metarank_core.zoo.spec import ModelSpec

log = logging.getLogger("metarank")

# A run is saved this often, unless that would take more than the share of its time.
CHECKPOINT_SECONDS, CHECKPOINT_SHARE = 60, 0.02


class _StoreWithoutOldCaches(Store):
    """For a forced refresh, which trusts only the features and scores that it has computed itself."""

    def __init__(self, url: str, patience: float) -> None:
        self._written: set[str] = set()
        super().__init__(url, patience)

    def read(self, path: str) -> bytes | None:
        # A checkpoint's path names the forced refresh that wrote it.
        is_old = is_cache(path) and path not in self._written and not path.startswith(CHECKPOINTS)
        return None if is_old else super().read(path)

    def write(self, path: str, data: bytes) -> None:
        super().write(path, data)
        self._written.add(path)


class _OpenDataset:
    def __init__(self, store: Store, work: Work, extractors: ExtractorPool) -> None:
        self.pictures = sum(work.dataset.sizes.values())
        self.dataset = open_registered(store, work.dataset)
        self.scorer = Scorer(store, self.dataset, extractors, work.view)
        self._work = work
        self._splits = cache(partial(training_splits, self.dataset))
        self._data: TrialData | None = None

    def trial_data(self, spec: ModelSpec, objective: Objective) -> TrialData:
        """Its decoded images serve every model."""
        side = side_for([spec])
        if not self._data or (self._data.side, self._data.objective) != (side, objective):
            self._data = TrialData(
                self.dataset,
                self._splits(),
                self.scorer.measured_view,
                side,
                objective=objective,
                precision=self._work.precision,
                device=self._work.device,
            )
        return self._data


class Worker:
    def __init__(self) -> None:
        self._stores: dict[tuple[str, str | None], Store] = {}
        self._extractors: dict[tuple[Precision, str], ExtractorPool] = {}
        self._datasets: dict[tuple[object, ...], _OpenDataset] = {}
        self._trainers = TrainerCache()

    def do(self, work: Work) -> WorkReport:
        """Store each result as soon as it exists. A failure is reported and recorded, never raised."""
        began, causes, accuracy = time.monotonic(), [], None
        for kind, path in work.paths.items():
            try:
                store = self._store(work)
                # A unit that is sent again, after its worker was lost, may be partly done.
                result = read_result(store, path) or write_result(store, path, self._compute(kind, store, work))
                if isinstance(result, Accuracy | StoredTrial):
                    accuracy = result.accuracy if isinstance(result, Accuracy) else result.test
                    store.delete(checkpoint_path(path))
            except Exception as error:
                log.warning("%s failed", work.title, exc_info=True)
                causes.append(cause_of(error))
                if isinstance(error, DamagedPack):
                    self._datasets.clear()
                    forget_download(work.dataset)
        report = report_on(work, " ".join(dict.fromkeys(causes)) or None, self._stores.get((work.store, work.repeat)))
        return report.model_copy(update={"accuracy": accuracy, "seconds": time.monotonic() - began})

    def _compute(self, kind: str, store: Store, work: Work) -> Result:
        opened, key, spec = self._open(store, work), work.dataset.key, work.model
        provenance = scoring_provenance(work.precision, work.device)
        if spec is None:
            return opened.scorer.description(key).model_copy(update={"provenance": provenance})
        spec = with_shared_weights(store, spec)
        if kind == "scores":
            for metric in work.metrics:
                if metric.source:
                    load_metric(
                        metric.source,
                        name=metric.name,
                        version=metric.version,
                        needs_logits=metric.needs_logits,
                    )
            names = [metric.name for metric in work.metrics]
            return scores_record(opened.scorer, key, spec, names, provenance, work.view)
        training = next(each for each in work.trainings if kind_of(each) == kind)
        data = opened.trial_data(spec, training.objective)
        watch = partial(_checkpointing, store, checkpoint_path(work.paths[kind]))
        try:
            candidate = run_trial(spec, training, data, cache=self._trainers, watch=watch)
            return tested_record(key, spec, training, candidate, data)[0]
        except ModelFailure as error:
            raise error.__cause__ or error from None
        finally:
            # Each trial is timed from scratch, and its features would pile up.
            data.extractions.clear()

    def _store(self, work: Work) -> Store:
        key = (work.store, work.repeat)
        if key not in self._stores:
            self._stores[key] = (_StoreWithoutOldCaches if work.repeat else Store)(work.store, work.outage_seconds)
        return self._stores[key]

    def _open(self, store: Store, work: Work) -> _OpenDataset:
        key = (work.store, work.repeat, work.dataset.key, work.precision, work.device, work.view)
        if key not in self._datasets:
            room = KEPT_PICTURES - sum(work.dataset.sizes.values())
            while self._datasets and sum(each.pictures for each in self._datasets.values()) > room:
                self._datasets.pop(next(iter(self._datasets))).dataset.close()
            extractors = self._extractors.setdefault(
                (work.precision, work.device), ExtractorPool(work.precision, work.device)
            )
            self._datasets[key] = _OpenDataset(store, work, extractors)
        return self._datasets[key]


def _checkpointing(store: Store, path: str, run: Run) -> Callable[[], None]:
    """So that a run that is stopped, by a time limit or a lost worker, goes on from there in the next refresh."""
    if checkpoint := read_arrays(store, path):
        run.resume(checkpoint)
    due = time.monotonic() + CHECKPOINT_SECONDS

    def save_if_due() -> None:
        nonlocal due
        if (began := time.monotonic()) > due:
            write_arrays(store, path, run.checkpoint())
            due = time.monotonic() + max(CHECKPOINT_SECONDS, (time.monotonic() - began) / CHECKPOINT_SHARE)

    return save_if_due
