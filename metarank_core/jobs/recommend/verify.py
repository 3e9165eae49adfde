"""Really fine-tune the favourites with a recipe, keep the winner, and add complete runs to the history."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from metarank_core.datasets import Dataset
from metarank_core.datasets.splitting import training_splits
from metarank_core.errors import cause_of
from metarank_core.features.device import working_device
from metarank_core.files import slug
from metarank_core.finetune.data import TrainingData
from metarank_core.finetune.halving import SuccessiveHalving, TrialResult
from metarank_core.finetune.pictures import decoding_side, with_view
from metarank_core.metadb import keys
from metarank_core.metadb.commits import contribute
from metarank_core.metadb.records import Result
from metarank_core.metadb.selectors import Known
from metarank_core.metadb.snapshots import DatasetEntry
from metarank_core.metadb.store import Store
from metarank_core.metrics import available_metrics
from metarank_core.metrics.objectives import guessing_value
from metarank_core.model import folder
from metarank_core.model.predictor import Tested
from metarank_core.progress import Progress
from metarank_core.ranking.records import accuracy_record, scores_record, scoring_provenance
from metarank_core.ranking.result import Verification, VerifiedModel
from metarank_core.ranking.scoring import Scorer
from metarank_core.recipe import Training
from metarank_core.settings import Settings
from metarank_core.trials import reading
from metarank_core.trials.clock import Clock
from metarank_core.trials.earlier import earlier_training
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.frozen import FIRST_ROWS
from metarank_core.trials.result import Trial
from metarank_core.trials.trials import Candidate, Trials
from metarank_core.zoo.spec import ModelSpec

# The largest shares of a budget for reading the pictures, for the frozen model, and for testing that.
READING_SHARE, FROZEN_SHARE, TESTING_SHARE = 0.4, 0.2, 0.1


@dataclass
class Verifier:
    store: Store
    scorer: Scorer
    settings: Settings
    progress: Progress
    # By identity, of the runs that were completed.
    results: dict[str, Known] = field(default_factory=dict)
    # Only then is a result comparable with others in the history.
    _has_usual_splits: bool = True
    _notes: list[str] = field(default_factory=list)

    def verify(self, specs: Sequence[ModelSpec], budget: float | None, output: Path | None) -> Verification:
        """The folder holds the frozen favourite until a run does as well on the validation pictures."""
        clock, dataset = Clock(budget or math.inf, time.monotonic()), self.scorer.dataset
        side = max(decoding_side(with_view(spec, self.scorer.view).preprocessing) for spec in specs)
        with (
            folder.claimed(output, f"{slug(dataset.name)}-finetuned") as claimed,
            closing(reading.ShrunkCopies(dataset, side)) as copies,
        ):
            pictures = self._affordable(copies, clock)
            earlier = earlier_training(specs, dataset, list(chain(*pictures.splits.values())), self.progress)
            self._has_usual_splits = pictures is dataset and not earlier.learnt
            splits = training_splits(
                pictures, progress=partial(self.progress, "Reading pictures"), learnt=earlier.learnt
            )
            self._notes += [*earlier.caveats, *splits.notes]
            data = TrainingData(pictures, splits, self.scorer.view, working_device(self.settings.device))
            return self._compare(specs, Trials(data, claimed, copies, self.settings, self.progress), clock)

    def _affordable(self, copies: reading.ShrunkCopies, clock: Clock) -> Dataset:
        pilot = reading.read_pilot(copies)
        subset = reading.subset_of(copies, pilot, READING_SHARE * clock.left / pilot.seconds)
        if subset.picture_count == copies.dataset.picture_count:
            return copies.dataset
        self._notes += [*reading.subset_notes(copies.dataset, subset), "So these runs do not enter the history."]
        return subset

    def _compare(self, specs: Sequence[ModelSpec], trials: Trials, clock: Clock) -> Verification:
        splits, runs, tested = trials.data.splits, {}, None
        training, testing = self.settings.training(splits.sizes["train"]), self._freeze(specs[0], trials, clock)
        halving = SuccessiveHalving(
            trials.data, training, self.settings.precision, clock.deadline - testing, self.progress
        )
        for run in halving.run(specs):
            if self._wins(run, trials, training):
                tested = run.outcome and Tested(splits.test, run.outcome.test)
            if run.status == "complete" and self._has_usual_splits:
                self._add_to_history(run, trials.data, training)
            accuracy = (
                None if not run.outcome or run.outcome.test.diverged else run.outcome.test.value(training.objective)
            )
            status = "diverged" if run.outcome and accuracy is None else run.status
            if run.outcome and status == "complete" and accuracy is not None:
                validation = run.outcome.validation[run.outcome.rate].value(training.objective)
                self.results[run.spec.identity] = Known(accuracy, validation)
            runs[run.spec.name] = VerifiedModel(
                name=run.spec.name, status=status, steps=run.steps, accuracy=accuracy, reason=run.reason
            )

        winner = trials.best
        if winner:
            tested = tested or trials.test(reading.shuffled(splits.test), clock.deadline)
            result = trials.conclude(tested, clock.spent, [], self._notes)
            if winner.frozen:
                self._notes.insert(0, f"No run did as well as the frozen model, so that is saved: {result.headline}.")
        return Verification(
            winner=winner.spec.name if winner and self._beats_guessing(winner, trials) else None,
            frozen=bool(winner and winner.frozen),
            weights=str(trials.output) if winner else None,
            recipe=training.label,
            objective=training.objective,
            runs=[runs[spec.name] for spec in specs],
            notes=list(dict.fromkeys(self._notes)),
        )

    def _freeze(self, spec: ModelSpec, trials: Trials, clock: Clock) -> float:
        """Save the frozen model, and give the seconds to keep for testing it."""
        extraction, seconds = trials.extraction(spec.seeing(self.scorer.view, self.scorer.side)), clock.left
        try:
            candidate = trials.freeze(extraction, FIRST_ROWS, time.monotonic() + FROZEN_SHARE * seconds)
            assert candidate.frozen
            trials.keep(candidate, candidate.frozen.save)
        except ModelFailure as error:
            self._notes.append(f"There is no frozen model to compare with: {error}")
            return 0
        trials.tried.append(candidate.trial)
        return max(min(len(trials.data.splits.test) * extraction.seconds_per_picture, TESTING_SHARE * seconds), 0)

    def _wins(self, run: TrialResult, trials: Trials, training: Training) -> bool:
        """Whether it is the best so far on the validation pictures. It is then saved."""
        if not (run.outcome and run.sweep):
            return False
        rate, objective, best = run.outcome.rate, training.objective, trials.best
        trainer, found, splits = run.sweep.trainers[rate], run.outcome.validation[rate], trials.data.splits
        recipe = {"name": training.label, **training.recipe.model_dump(exclude={"learning_rates"})}
        trial = Trial(
            model=run.spec.name,
            kind="finetuned",
            size=trainer.spec.preprocessing.size,
            validation=trials.figure(found),
            pictures=min(len(splits.train), run.steps * training.recipe.batch_size),
            seconds=round(run.outcome.seconds, 1),
            recipe=recipe | {"steps": run.steps, "learning_rate": rate},
            note=run.reason,
        )
        trials.tried.append(trial)
        candidate = Candidate(trainer.spec, trial, found, splits.validation or splits.train)
        if found.diverged or not self._beats_guessing(candidate, trials):
            return False
        if best and best.validation:
            if not (paired := candidate.paired_with(best)):
                return False
            ours, theirs = (each.sort_key(objective) for each in paired)
            # A tie with the frozen model goes to what was asked for.
            if ours[0] < theirs[0] if best.frozen else ours <= theirs:
                return False
        trials.keep(candidate, trainer.save)
        return True

    def _beats_guessing(self, candidate: Candidate, trials: Trials) -> bool:
        found, objective = (
            candidate.frozen.out_of_fold if candidate.frozen else candidate.validation,
            self.settings.objective,
        )
        assert found
        return found.value(objective) > guessing_value(objective, trials.sizes, found.class_sizes(len(trials.sizes)))

    def _add_to_history(self, run: TrialResult, data: TrainingData, training: Training) -> None:
        """With the scores and the description that a refresh would store. The pictures stay where they are."""
        assert run.outcome
        spec, settings, splits, scorer = run.spec, self.settings, data.splits, self.scorer
        key, precision = keys.dataset_key(splits.keys), settings.precision
        entry = DatasetEntry(key=key, name=data.dataset.name, splits=splits.keys, sizes=splits.sizes)
        versions = {name: metric.version for name, metric in available_metrics().items()}
        results: dict[str, Result] = {
            keys.accuracy_path(key, spec, training, precision): accuracy_record(
                key, spec, training, run.outcome, precision
            )
        }
        try:
            provenance = scoring_provenance(precision, settings.device)
            scores = scores_record(scorer, key, spec, list(versions), provenance, settings.view)
            results[keys.scores_path(key, spec, versions, precision, settings.view)] = scores
            results[keys.description_path(key)] = scorer.description(key)
            contribute(self.store, f"verify {spec.name} on {entry.name}", [entry], results)
        except Exception as error:  # the weights and their figures must outlive a store or an encoder that fails
            self._notes.append(f"The result of {spec.name} did not enter the history: {cause_of(error)}")
