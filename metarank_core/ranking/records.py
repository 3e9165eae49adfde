"""What a history keeps of a scoring and of a fine-tuning."""

from collections.abc import Sequence

from metarank_core.features.device import working_device
from metarank_core.features.pool import ExtractorPool
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.sweep import Outcome
from metarank_core.metadb.records import Accuracy, Provenance, Scores
from metarank_core.ranking.scoring import Scorer
from metarank_core.recipe import Training
from metarank_core.settings import Precision
from metarank_core.zoo.spec import ModelSpec


def scoring_provenance(precision: Precision, device: str = "auto") -> Provenance:
    return Provenance.here(str(working_device(device)), ExtractorPool(precision, device).arithmetic, precision)


def scores_record(
    scorer: Scorer, dataset: str, spec: ModelSpec, metrics: Sequence[str], provenance: Provenance, view: str = "auto"
) -> Scores:
    return scorer.record(dataset, spec, metrics).model_copy(update={"view": view, "provenance": provenance})


def accuracy_record(
    dataset: str, spec: ModelSpec, training: Training, outcome: Outcome, precision: Precision
) -> Accuracy:
    def figure(found: Evaluation) -> float | None:
        return None if found.diverged else found.value(training.objective)

    return Accuracy(
        provenance=Provenance.here(outcome.device, outcome.arithmetic, precision),
        dataset=dataset,
        model=spec,
        training=training,
        accuracy=figure(outcome.test),
        learning_rate=outcome.rate,
        validation={rate: figure(found) for rate, found in outcome.validation.items()},
        test_size=len(outcome.test),
        seconds=outcome.seconds,
    )
