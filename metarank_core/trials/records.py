"""What a history keeps of a trial."""

import time

from metarank_core.features.device import uses_bfloat16
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metadb.keys import dataset_key
from metarank_core.metadb.records import Accuracy, Provenance, StoredTrial
from metarank_core.metadb.snapshots import DatasetEntry
from metarank_core.recipe import Training
from metarank_core.trial import Trial
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.data import TrialData
from metarank_core.trials.failures import model_at_fault
from metarank_core.zoo.spec import ModelSpec


def entry_of(data: TrialData) -> DatasetEntry:
    """For a dataset whose images stay where they are."""
    splits = data.splits
    return DatasetEntry(key=dataset_key(splits.keys), name=data.dataset.name, splits=splits.keys, sizes=splits.sizes)


def stored_trial(dataset: str, spec: ModelSpec, recipe: str, trial: Trial, data: TrialData) -> StoredTrial:
    return StoredTrial(
        provenance=_provenance(data),
        dataset=dataset,
        model=spec,
        recipe=recipe,
        objective=data.objective,
        trial=trial,
        baseline=data.baseline,
        side=data.typical_side,
    )


def tested_record(
    dataset: str, spec: ModelSpec, training: Training, candidate: Candidate, data: TrialData
) -> tuple[Accuracy | StoredTrial, Evaluation]:
    """Evaluate a trial on the test split. One with a zeroed head teaches the ranker, and any other the planner."""

    def metric(evaluation: Evaluation) -> float | None:
        return None if evaluation.diverged else evaluation.value(training.objective)

    assert candidate.test
    began = time.monotonic()
    with model_at_fault():
        test = candidate.test()
    seconds = time.monotonic() - began
    if training.recipe.head == "fitted":
        facts = {"test": metric(test), "test_images": len(test), "test_seconds": round(seconds, 1)}
        return stored_trial(dataset, spec, training.label, candidate.trial, data).model_copy(update=facts), test
    accuracy = Accuracy(
        provenance=_provenance(data),
        dataset=dataset,
        model=spec,
        training=training,
        accuracy=metric(test),
        learning_rate=next(iter(candidate.by_rate)),
        validation={rate: metric(evaluation) for rate, evaluation in candidate.by_rate.items()},
        test_size=len(test),
        seconds=candidate.trial.seconds + seconds,
    )
    return accuracy, test


def _provenance(data: TrialData) -> Provenance:
    arithmetic = "bfloat16" if uses_bfloat16(data.precision, data.device) else "float32"
    return Provenance.here(str(data.device), arithmetic, data.precision)
