"""A fine-tuned network together with a classifier: on a frozen network, or on its own earlier depths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metrics.arrays import Floats, Indices
from metarank_core.metrics.classifier import MAX_ANCHORS
from metarank_core.metrics.stacking import stacking_weights
from metarank_core.model.folder import CLASSIFIER_FILE, CONFIG_FILE, FROZEN_PREFIX, WEIGHTS_FILE
from metarank_core.model.record import Blend, FrozenNetwork
from metarank_core.model.weights import save_classifier
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.data import TrialData
from metarank_core.trials.running import metric_of

# No time is kept for the fit of a classifier on the network's own depths, and on this many images it takes a second.
MAX_DEPTH_IMAGES = MAX_ANCHORS // 2


def blended(finetuned: Candidate, frozen: Candidate, data: TrialData) -> Candidate | None:
    """Of two networks. None if they share no validation image."""
    ours, theirs = finetuned.shared_rows(frozen)
    if frozen.logits is None or not len(ours):
        return None

    def save(folder: Path, classes: Sequence[str]) -> None:
        with TemporaryDirectory(dir=folder) as scratch:
            frozen.save(Path(scratch), classes)
            Path(scratch, CLASSIFIER_FILE).replace(folder / CLASSIFIER_FILE)
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                Path(scratch, name).replace(folder / f"{FROZEN_PREFIX}{name}")

    spec = frozen.spec
    network = FrozenNetwork(
        model=spec.name, source=spec.source, licence=spec.licence, preprocessing=spec.preprocessing, int8=frozen.int8
    )
    blend = _blend(finetuned, ours, frozen.logits[theirs], network, save, data)
    pictures = max(finetuned.trial.pictures, frozen.trial.pictures)
    return replace(blend, partner=spec, trial=blend.trial.model_copy(update={"pictures": pictures}))


def blended_with_depths(finetuned: Candidate, views: Sequence[int], data: TrialData) -> Candidate | None:
    """Of one network, so it costs no more to run. The `views` are a frozen model's, which has learnt no image."""
    if finetuned.rows is None or tuple(views) == (0,):
        return None
    rows = finetuned.rows[:MAX_DEPTH_IMAGES]
    classifier, out_of_fold = rows.fit(views)
    logits = out_of_fold[data.is_validation[: len(rows.labels)]]
    return _blend(
        finetuned, np.arange(len(logits)), logits, None, lambda folder, _: save_classifier(folder, classifier), data
    )


def _blend(
    finetuned: Candidate,
    rows: Indices,
    logits: Floats,
    frozen: FrozenNetwork | None,
    save_rest: Callable[[Path, Sequence[str]], None],
    data: TrialData,
) -> Candidate:
    """`logits` are the classifier's on those `rows` of the fine-tuned model's validation images."""
    assert finetuned.logits is not None
    labels = finetuned.evaluation.labels[rows]
    both = [finetuned.logits[rows], logits]
    weights = stacking_weights(both, labels, data.objective, expected=(0.5, 0.5)).round(3)
    evaluation = Evaluation.of(np.tensordot(weights, both, 1), labels)
    facts = {
        "kind": "blend",
        "validation": metric_of(evaluation, data),
        "held_out": metric_of(evaluation, data),
        "held_out_images": len(evaluation),
        "seconds": 0,
        "note": f"With frozen {frozen.model} at {frozen.preprocessing.size} pixels." if frozen else "With its depths.",
    }

    def save(folder: Path, classes: Sequence[str]) -> None:
        save_rest(folder, classes)
        finetuned.save(folder, classes)

    return Candidate(
        finetuned.spec,
        finetuned.trial.model_copy(update=facts),
        held_out=[finetuned.held_out[row] for row in rows],
        evaluation=evaluation,
        save=save,
        int8=finetuned.int8,
        blend=Blend(network_weight=weights[0], classifier_weight=weights[1], frozen=frozen),
    )
