"""One fine-tuning against the clock, from its first head to its verdicts on the validation pictures."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from metarank_core.datasets import Picture
from metarank_core.features.memory import reusing_memory
from metarank_core.finetune.heads import FIRST_FIT, fit_head, set_head
from metarank_core.finetune.pictures import DecodedPictures
from metarank_core.finetune.timed import TimedRun
from metarank_core.finetune.trainer import Trainer
from metarank_core.jobs.train.prospects import Option
from metarank_core.trials.failures import model_at_fault
from metarank_core.trials.frozen import FIRST_ROWS, MIN_ROWS
from metarank_core.trials.result import Trial
from metarank_core.trials.trials import Candidate, Trials

# The most pictures that still help a run, unless they are fewer than the first epochs or more than the second.
MAX_DRAWS, MIN_EPOCHS, MAX_EPOCHS = 6400, 10, 60
# The largest shares of a trial's time for validating, and for fitting the head anew.
VALIDATION_SHARE, REFITTING_SHARE = 0.08, 0.3
MAX_VALIDATION = 1000
# If the time runs out, this share of the pictures is enough to fit the head to.
MIN_REFITTED = 0.75


class Timetable(NamedTuple):
    """The seconds for each part of a trial. `refitting` is 0 where it would take too long."""

    learning: float
    refitting: float
    validating: float
    validated: int

    @classmethod
    def of(cls, trials: Trials, spare: float, seconds_per_picture: float) -> Self:
        affordable = max(MIN_ROWS, int(VALIDATION_SHARE * spare / seconds_per_picture))
        validated = min(int(trials.held_out.sum()), MAX_VALIDATION, affordable)
        validating, refitting = validated * seconds_per_picture, len(trials.pictures) * seconds_per_picture
        if len(trials.pictures) > FIRST_ROWS or refitting > REFITTING_SHARE * spare:
            refitting = 0
        return cls(spare - refitting - validating, refitting, validating, validated)


def fine_tune(trials: Trials, option: Option, timetable: Timetable) -> tuple[Candidate, Trainer]:
    began, (effort, frozen, _), data, held_out = time.monotonic(), option, trials.data, trials.held_out
    spec, size, rows = effort.spec, effort.spec.preprocessing.size, len(frozen.rows.labels)
    deadline, objective = began + timetable.learning + 1.2 * timetable.refitting, trials.settings.objective

    def decoded(pictures: Sequence[Picture]) -> DecodedPictures:
        return DecodedPictures(data.dataset, pictures, data.splits.classes, spec.preprocessing, data.device)

    def report(percent: int) -> None:
        trials.progress(f"Fine-tuning {spec.name} at {size} pixels", percent, 100)

    pictures = decoded(trials.pictures)
    validated = [trials.pictures[row] for row in held_out[:rows].nonzero()[0][: timetable.validated]]
    validation = decoded(validated)
    most = min(max(MAX_DRAWS, MIN_EPOCHS * len(pictures)), MAX_EPOCHS * len(pictures), int(2 * effort.draws))
    with model_at_fault():
        run = TimedRun.start(effort, frozen.head(~held_out[:rows], FIRST_FIT), pictures, most, trials.settings)
        run.learn(held_out, began + timetable.learning, report)
        model = run.at_full_size()

    with model_at_fault(), reusing_memory():
        # A short run leaves the head behind the features, and the head has seen only small crops.
        features = model.features(pictures, deadline if timetable.refitting else 0)
        is_refitted = len(features) >= MIN_REFITTED * len(pictures) and np.isfinite(features).all()
        labels, learnt = pictures.labels[: len(features)].numpy(), ~held_out[: len(features)]
        if is_refitted:
            set_head(model.head, fit_head(features[learnt], labels[learnt], model.classes, objective))
        found = model.evaluate(validation, time.monotonic() + 2 * timetable.validating)
        if is_refitted:
            set_head(model.head, fit_head(features, labels, model.classes, objective))
            run.seen.update(range(len(features)))
    trial = Trial(
        model=spec.name,
        kind="finetuned",
        size=size,
        validation=trials.figure(found),
        pictures=len(run.seen),
        seconds=round(time.monotonic() - began, 1),
        recipe=run.recipe | {"last_head": "ridge regression" if is_refitted else "as trained"},
        note=f"{run.done:,} steps at {effort.training_size} pixels.",
    )
    return Candidate(spec, trial, found, validated), model
