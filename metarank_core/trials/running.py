"""Run one trial. A refresh, `--verify` and `train` all do it here."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageOps

from metarank_core.features.extractor import Extractor
from metarank_core.features.outputs import Outputs
from metarank_core.finetune.data import TrainerCache
from metarank_core.finetune.evaluation import Evaluation
from metarank_core.finetune.heads import LinearHead, head_of, set_head
from metarank_core.finetune.pictures import as_used, labels_of
from metarank_core.finetune.run import Run
from metarank_core.metrics.arrays import Floats
from metarank_core.metrics.classifier import views_of
from metarank_core.metrics.stacking import stacking_weights
from metarank_core.recipe import Training
from metarank_core.samples import FIRST_SAMPLE, HELD_OUT_SAMPLE, QUICK_SIDE
from metarank_core.trial import Trial
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.data import TrialData
from metarank_core.trials.failures import model_at_fault
from metarank_core.trials.frozen import FrozenModel, Rows
from metarank_core.trials.reading import shuffled
from metarank_core.zoo.spec import ModelSpec

# Images are flipped if their mirror images keep this share of the probability of their true class.
MIRRORED_SHARE = 0.95
# What the earlier depths add is measured on at most this many images.
COMPARED_IMAGES = 768


class Allowance(NamedTuple):
    """Moments of `time.monotonic` by which the training and the whole trial end, and the most images for the head."""

    training_ends: float = math.inf
    ends: float = math.inf
    images: int | None = None


UNLIMITED = Allowance()


def run_trial(
    spec: ModelSpec,
    training: Training,
    data: TrialData,
    allowance: Allowance = UNLIMITED,
    cache: TrainerCache | None = None,
    watch: Callable[[Run], Callable[[], None]] | None = None,
) -> Candidate:
    """`watch` gets the fine-tuning before it starts, and gives what to call after each step. Raises `ModelFailure`."""
    began = time.monotonic()
    if not training.steps:
        candidate = _frozen(as_used(spec, training.recipe, data.view), data, allowance)
    else:
        run = _started(spec, training, data, cache)
        after_step = watch(run) if watch else None
        began -= run.seconds
        stage = f"Fine-tuning {spec.name} at {run.spec.preprocessing.size} pixels"

        def report(share: float) -> None:
            data.progress(stage, int(100 * share), 100)
            if after_step:
                after_step()

        with model_at_fault():
            run.train(allowance.training_ends, report)
        data.progress(stage, 100, 100)
        candidate = _refitted(run, data, allowance) if training.recipe.head == "fitted" else _as_trained(run, data)

    validation = set(data.splits.validation)
    is_validation = np.array([picture in validation for picture in candidate.held_out], dtype=bool)
    facts = {
        "validation": metric_of(candidate.evaluation[is_validation], data),
        "held_out": metric_of(candidate.evaluation, data),
        "held_out_images": len(candidate.held_out),
        "seconds": round(time.monotonic() - began, 1),
        "recipe": {"name": training.label} | candidate.trial.recipe,
    }
    return replace(candidate, trial=candidate.trial.model_copy(update=facts))


def metric_of(evaluation: Evaluation, data: TrialData) -> float | None:
    return round(evaluation.value(data.objective), 2) if len(evaluation) and not evaluation.diverged else None


def _frozen(spec: ModelSpec, data: TrialData, allowance: Allowance) -> Candidate:
    extraction = data.frozen_extraction(spec)
    extraction.extend(allowance.images or len(data.pictures), allowance.ends, data.least_images)
    model = FrozenModel.fit(spec, data.rows(extraction))
    rows = model.rows
    is_evidence = data.is_evidence[: extraction.count]
    evaluation = Evaluation.of(model.out_of_fold, rows.labels)[is_evidence]
    out_of_fold = metric_of(evaluation, data)
    last_layer = out_of_fold
    if model.classifier.views != (0,) and out_of_fold is not None:
        last_layer = out_of_fold - _gain_from_depths(rows[:COMPARED_IMAGES], model.classifier.views)
    trial = Trial(
        model=spec.name,
        kind="frozen",
        size=spec.preprocessing.size,
        pictures=extraction.count,
        head_images=extraction.count,
        last_layer=last_layer,
        recipe={"classifier": "kernel ridge regression", "views": model.classifier.views},
        note="" if out_of_fold is None else f"{out_of_fold:.1f}% out of fold, on {len(evaluation):,} images.",
    )

    def logits(outputs: Outputs) -> Floats:
        return model.classifier.logits(views_of(outputs.features, outputs.depths))

    return Candidate(
        spec,
        trial,
        held_out=list(compress(data.pictures, is_evidence)),
        evaluation=evaluation,
        save=model.save,
        test=lambda: _tested(extraction.extractor, logits, data),
        logits=model.out_of_fold[is_evidence],
        int8=extraction.extractor.load().int8,
        frozen=model,
    )


def _gain_from_depths(rows: Rows, views: Sequence[int]) -> float:
    """The points that they add to the last layer's features, out of fold."""
    every, last = (Evaluation.of(rows.fit(each)[1], rows.labels).value(rows.objective) for each in (views, [0]))
    return round(every - last, 2)


def _started(spec: ModelSpec, training: Training, data: TrialData, cache: TrainerCache | None) -> Run:
    """A fitted head starts from the frozen model's features of training images."""
    head = None
    if training.recipe.head == "fitted":
        extraction = data.frozen_extraction(spec.seeing(data.view, QUICK_SIDE))
        extraction.extend(FIRST_SAMPLE, least=data.least_images)
        rows = data.rows(extraction)
        head = rows[~data.is_validation[: extraction.count]].head()
        if training.recipe.flip == "auto":
            recipe = training.recipe.model_copy(update={"flip": _mirrors_well(extraction.extractor, head, data)})
            training = training.model_copy(update={"recipe": recipe})
    with model_at_fault():
        run = Run.start(spec, data, training, data.precision, cache)
        for trainer in run.trainers.values():
            if head:
                set_head(trainer.head, head)
            trainer.wait()
    return run


def _mirrors_well(extractor: Extractor, head: LinearHead, data: TrialData) -> bool:
    """Whether the head is as sure of the mirror images of some validation images as of themselves."""
    pictures = list(compress(data.pictures, data.is_validation))[: FIRST_SAMPLE // 2]
    if not pictures:
        return False
    images = [data.dataset.decode(picture, data.side) for picture in pictures]
    labels = labels_of(pictures, data.splits.classes)
    with model_at_fault():
        both = [extractor(each).features for each in (images, list(map(ImageOps.mirror, images)))]
    plain, mirrored = (Evaluation.of(head.logits(each), labels).smooth_value("accuracy") for each in both)
    return mirrored >= MIRRORED_SHARE * plain


def _as_trained(run: Run, data: TrialData) -> Candidate:
    with model_at_fault():
        by_rate = run.validate()
    rate = next(iter(by_rate))
    trainer = run.trainers[rate]
    spec = run.spec
    test = run.pictures["test"]

    def save(folder: Path, classes: Sequence[str]) -> None:
        backbone, _ = trainer.trained_backbone(spec)
        backbone.save(folder, classes, spec.preprocessing)

    return Candidate(
        spec,
        _trial_of(run, rate, len(run.seen)),
        held_out=data.splits.validation or data.splits.train,
        evaluation=by_rate[rate],
        save=save,
        test=lambda: trainer.evaluate(test),
        by_rate=by_rate,
    )


def _refitted(run: Run, data: TrialData, allowance: Allowance) -> Candidate:
    """A short run leaves the head far behind the features, so the head is mixed with one that is fitted to them."""
    spec = run.spec
    with model_at_fault():
        rate = next(iter(run.validate() if len(run.trainers) > 1 else run.trainers))
        backbone, layer = run.trainers[rate].trained_backbone(spec)
    extraction = data.extraction(data.extractor(spec, backbone), data.pictures)
    extraction.extend(allowance.images or len(data.pictures), allowance.ends, data.least_images)
    rows = data.rows(extraction)
    is_validation = data.is_validation[: extraction.count]
    validation = rows[is_validation]
    assert extraction.outputs.logits is not None
    logits = extraction.outputs.logits[is_validation].astype(float)
    head = head_of(layer)
    if head:
        both = [rows[~is_validation].head().logits(validation.views[0]), logits]
        weights = stacking_weights(both, validation.labels, data.objective, expected=(1, 0))
        logits = np.tensordot(weights, both, 1)
        # Once it has been evaluated, the head learns from the validation images too.
        head = LinearHead(*(weights[0] * new + weights[1] * old for new, old in zip(rows.head(), head, strict=True)))
        set_head(layer, head)

    learnt = {*data.pictures[: extraction.count], *(data.splits.train[row] for row in run.seen)}
    extractor = extraction.extractor
    return Candidate(
        spec,
        _trial_of(run, rate, len(learnt), head_images=extraction.count),
        held_out=list(compress(data.pictures, is_validation)),
        evaluation=Evaluation.of(logits, validation.labels),
        save=lambda folder, classes: backbone.save(folder, classes, spec.preprocessing),
        test=lambda: _tested(extractor, lambda each: head.logits(each.features) if head else each.logits, data),
        logits=logits,
        rows=rows,
        int8=extractor.load().int8,
    )


def _trial_of(run: Run, rate: float, images: int, head_images: int = 0) -> Trial:
    recipe = run.training.recipe
    training_size = run.trainers[rate].spec.preprocessing.size
    return Trial(
        model=run.spec.name,
        kind="finetuned",
        size=run.spec.preprocessing.size,
        training_size=training_size,
        pictures=images,
        head_images=head_images,
        samples=run.done * recipe.batch_size,
        recipe=recipe.model_dump(exclude={"learning_rates", "rate_factor"})
        | {"steps": run.done, "learning_rate": rate},
        note=f"{run.done:,} steps at {training_size} pixels.",
    )


def _tested(extractor: Extractor, logits: Callable[[Outputs], Any], data: TrialData) -> Evaluation:
    """On the same sample for every trial. All of the test split would often cost more than the trial."""
    test = shuffled(data.splits.test)[:HELD_OUT_SAMPLE]
    extraction = data.extraction(extractor, test)
    extraction.extend(len(test), least=len(test))
    return Evaluation.of(logits(extraction.outputs), labels_of(test, data.splits.classes))
