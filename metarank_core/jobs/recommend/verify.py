"""Run a recipe's trial for each of the top-ranked models, keep the winner, and add complete ones to the history."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from metarank_core.errors import cause_of
from metarank_core.features.device import nominal_speed
from metarank_core.files import slug
from metarank_core.metadb import keys
from metarank_core.metadb.commits import contribute
from metarank_core.metadb.records import Result
from metarank_core.metadb.selectors import Known
from metarank_core.metadb.store import Store
from metarank_core.metrics import available_metrics
from metarank_core.metrics.objectives import guessing_value
from metarank_core.model import folder
from metarank_core.model.predictor import Tested
from metarank_core.progress import Progress
from metarank_core.ranking.records import scores_record, scoring_provenance
from metarank_core.ranking.result import Verification, VerifiedModel
from metarank_core.ranking.scoring import Scorer
from metarank_core.recipe import Recipe, Training
from metarank_core.samples import SAMPLE_SIZES
from metarank_core.selection.planning.costs import Costs, Speed, Way
from metarank_core.selection.planning.planner import PROBING_SHARE
from metarank_core.settings import Settings
from metarank_core.trials import reading
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.clock import Clock
from metarank_core.trials.data import TrialData
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.opening import READING_SHARE, opened, side_for
from metarank_core.trials.output import Output
from metarank_core.trials.records import entry_of, tested_record
from metarank_core.trials.running import Allowance, run_trial
from metarank_core.zoo.spec import ModelSpec

MAX_FROZEN_IMAGES = 3000


@dataclass
class Verifier:
    """The folder holds the frozen top-ranked model until a trial does better on the validation images."""

    store: Store
    scorer: Scorer
    settings: Settings
    clock: Clock
    progress: Progress
    # By identity, of the trials that were completed.
    results: dict[str, Known] = field(default_factory=dict)
    _notes: list[str] = field(default_factory=list)
    # Of the saved model, if it was fine-tuned.
    _tested: Tested | None = None
    _has_run: bool = False
    _enters_history: bool = False

    def verify(self, specs: Sequence[ModelSpec], path: Path | None) -> Verification:
        dataset = self.scorer.dataset
        settings = self.settings
        with (
            folder.claimed(path, f"{slug(dataset.name)}-finetuned") as claimed,
            closing(reading.ShrunkCopies(dataset, side_for(specs))) as copies,
        ):
            pilot = reading.read_pilot(copies)
            count = READING_SHARE * self.clock.left / pilot.seconds
            read = opened(copies, pilot, specs, count, self.progress, as_refresh=True)
            splits = read.splits
            self._notes += [*read.caveats, *splits.notes]
            if not read.is_whole:
                self._notes.append("These runs do not enter the history, since a refresh would use other images.")
            data = TrialData(
                read.dataset,
                splits,
                self.scorer.view,
                copies.side,
                objective=settings.objective,
                precision=settings.precision,
                device=settings.device,
                learnt=read.learnt,
                stored=self.scorer.stored_outputs,
                progress=self.progress,
            )
            rate = nominal_speed(data.device)
            speeds = {spec.identity: Speed.nominal(spec, rate) for spec in specs}
            costs = Costs(speeds, pilot.decoding, len(data.pictures), data.least_images, len(splits.test))
            output = Output(data, claimed, copies)
            training = settings.training(splits.sizes["train"])
            self._enters_history = read.is_whole
            self._save_frozen(specs[0], output, costs)
            runs = [self._run(spec, training, output, costs) for spec in specs]
            verification = self._concluded(output, training, runs)
            for spec in (spec for spec in specs if spec.identity in self.results and read.is_whole):
                self._add_scores(spec, data, costs)
        return verification.model_copy(update={"notes": list(dict.fromkeys(self._notes))})

    def _save_frozen(self, spec: ModelSpec, output: Output, costs: Costs) -> None:
        """At the size at which the recommendation has measured it."""
        data = output.data
        used = spec.seeing(data.view, self.scorer.side)
        training = Training.of("frozen", Recipe(steps=0, head="fitted"), data.objective, len(data.pictures))
        allowance = Allowance(ends=time.monotonic() + PROBING_SHARE * self.clock.left, images=MAX_FROZEN_IMAGES)
        try:
            output.offer(run_trial(used, training, data, allowance))
        except ModelFailure as error:
            self._notes.append(f"There is no frozen model to compare with: {error}")
            return
        if seconds := data.frozen_extraction(used).seconds_per_picture:
            costs.note_speed(spec.identity, used.preprocessing.size, seconds, also_for_others=True)

    def _run(self, spec: ModelSpec, training: Training, output: Output, costs: Costs) -> VerifiedModel:
        """The first is shortened to fit the time. Any other starts only if it should finish."""
        data = output.data
        way = Way.of(spec, training.label, training.recipe.model_copy(update={"steps": training.steps}), costs.images)
        evaluated = costs.images if training.recipe.head == "fitted" else 2 * len(data.splits.validation)
        evaluating = evaluated * costs.image(way.model, way.size) + costs.testing(way.model, way.size)
        if (best := output.best) and best.frozen:
            evaluating += costs.testing(best.spec.identity, best.spec.preprocessing.size)
        needed = evaluating + (way.samples * costs.sample(way) if self._has_run else 0)
        if needed > self.clock.left:
            return _without_result(spec, "out of time", "The budget does not allow it to finish.")
        try:
            allowance = Allowance(self.clock.deadline - evaluating, self.clock.deadline)
            candidate = run_trial(spec, training, data, allowance)
            record, test = tested_record(entry_of(data).key, spec, training, candidate, data)
            if not test.diverged and _beats_guessing(candidate, data):
                if output.offer(candidate):
                    self._tested = None if candidate.trial.head_images else Tested(data.splits.test, test)
            else:
                output.tried.append(candidate.trial)
        except ModelFailure as error:
            return _without_result(spec, "failed", str(error))
        self._has_run = True
        steps = candidate.trial.recipe.get("steps", 0)
        accuracy = None if test.diverged else test.value(training.objective)
        run = VerifiedModel(name=spec.name, status="complete", steps=steps, accuracy=accuracy, reason="")
        if steps < training.steps:
            reason = "The budget shortened it, so it does not enter the history."
            return run.model_copy(update={"status": "out of time", "reason": reason})
        if self._enters_history:
            path = keys.accuracy_path(record.dataset, spec, training, self.settings.precision)
            self._add_to_history(spec, data, lambda: {path: record})
        if accuracy is None:
            return run.model_copy(update={"status": "diverged"})
        self.results[spec.identity] = Known(accuracy, candidate.trial.held_out)
        return run

    def _concluded(self, output: Output, training: Training, runs: list[VerifiedModel]) -> Verification:
        winner = output.best
        if winner:
            tested = self._tested or output.test(reading.shuffled(output.data.splits.test), self.clock.deadline)
            result = output.conclude(tested, self.clock.spent, [], self._notes)
            if winner.frozen and training.steps:
                self._notes.insert(0, f"No run did better than the frozen model, so that is saved: {result.headline}.")
        return Verification(
            winner=winner.spec.name if winner and _beats_guessing(winner, output.data) else None,
            frozen=bool(winner and winner.frozen),
            weights=str(output.folder) if winner else None,
            recipe=training.label,
            objective=training.objective,
            runs=runs,
            notes=[],
        )

    def _add_scores(self, spec: ModelSpec, data: TrialData, costs: Costs) -> None:
        """Those that a refresh would store, and the dataset's description, if the budget allows."""
        scored = 2 * min(costs.images, SAMPLE_SIZES[-1])
        if scored * costs.image(spec.identity, spec.preprocessing.size) > self.clock.left:
            self._notes.append(f"There was no time to compute the metrics of {spec.name} for the history.")
            return
        settings = self.settings
        key = entry_of(data).key
        versions = {name: metric.version for name, metric in available_metrics().items()}

        def results() -> dict[str, Result]:
            provenance = scoring_provenance(settings.precision, settings.device)
            scores = scores_record(self.scorer, key, spec, list(versions), provenance, settings.view)
            return {
                keys.scores_path(key, spec, versions, settings.precision, settings.view): scores,
                keys.description_path(key): self.scorer.description(key),
            }

        self._add_to_history(spec, data, results)

    def _add_to_history(self, spec: ModelSpec, data: TrialData, results: Callable[[], dict[str, Result]]) -> None:
        entry = entry_of(data)
        try:
            contribute(self.store, f"verify {spec.name} on {entry.name}", [entry], results())
        except Exception as error:  # the weights and their metrics must outlive a store or an encoder that fails
            self._notes.append(f"The result of {spec.name} did not enter the history: {cause_of(error)}")


def _without_result(spec: ModelSpec, status: str, reason: str) -> VerifiedModel:
    return VerifiedModel(name=spec.name, status=status, steps=0, accuracy=None, reason=reason)


def _beats_guessing(candidate: Candidate, data: TrialData) -> bool:
    found = candidate.evaluation
    sizes = found.class_sizes(len(data.sizes))
    return bool(len(found)) and found.value(data.objective) > guessing_value(data.objective, data.sizes, sizes)
