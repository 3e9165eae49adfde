"""A fine-tuned and a frozen model together."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from metarank_core.finetune.evaluation import Evaluation
from metarank_core.metrics.stacking import stacking_weights
from metarank_core.model.folder import CLASSIFIER_FILE, CONFIG_FILE, FROZEN_PREFIX, WEIGHTS_FILE
from metarank_core.model.record import Blend
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.data import TrialData
from metarank_core.trials.running import metric_of


def blended(finetuned: Candidate, frozen: Candidate, data: TrialData) -> Candidate | None:
    """With the weights that suit the validation images which both have. None if there are none."""
    ours, theirs = finetuned.shared_rows(frozen)
    if finetuned.logits is None or frozen.logits is None or not len(ours):
        return None
    labels = finetuned.evaluation.labels[ours]
    both = [finetuned.logits[ours], frozen.logits[theirs]]
    weights = stacking_weights(both, labels, data.objective, expected=(0.5, 0.5)).round(3)
    evaluation = Evaluation.of(np.tensordot(weights, both, 1), labels)
    spec = frozen.spec
    facts = {
        "kind": "blend",
        "validation": metric_of(evaluation, data),
        "held_out": metric_of(evaluation, data),
        "held_out_images": len(evaluation),
        "pictures": max(finetuned.trial.pictures, frozen.trial.pictures),
        "seconds": 0,
        "note": f"With frozen {spec.name} at {spec.preprocessing.size} pixels.",
    }

    def save(folder: Path, classes: Sequence[str]) -> None:
        with TemporaryDirectory(dir=folder) as scratch:
            frozen.save(Path(scratch), classes)
            Path(scratch, CLASSIFIER_FILE).replace(folder / CLASSIFIER_FILE)
            for name in (CONFIG_FILE, WEIGHTS_FILE):
                Path(scratch, name).replace(folder / f"{FROZEN_PREFIX}{name}")
        finetuned.save(folder, classes)

    return Candidate(
        finetuned.spec,
        finetuned.trial.model_copy(update=facts),
        held_out=[finetuned.held_out[row] for row in ours],
        evaluation=evaluation,
        save=save,
        int8=finetuned.int8,
        partner=spec,
        blend=Blend(
            model=spec.name,
            source=spec.source,
            licence=spec.licence,
            preprocessing=spec.preprocessing,
            int8=frozen.int8,
            finetuned_weight=weights[0],
            frozen_weight=weights[1],
        ),
    )
