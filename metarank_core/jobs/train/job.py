"""One run of `train`: read, search, test, and tell the history."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from metarank_core.datasets import Dataset, Picture
from metarank_core.errors import InputError, cause_of
from metarank_core.features import meta
from metarank_core.features.device import nominal_speed, working_device
from metarank_core.features.latency import EXPORTED, latency_ms, onnx_latency_ms
from metarank_core.features.outputs import Outputs
from metarank_core.features.pool import ExtractorPool
from metarank_core.jobs.train.candidates import Candidates
from metarank_core.jobs.train.search import Search
from metarank_core.metadb.commits import contribute
from metarank_core.metadb.fit import fitted_selector
from metarank_core.metadb.keys import dataset_key, planned_trial_path
from metarank_core.metadb.snapshots import answering_snapshot
from metarank_core.metadb.store import Store, StoreError
from metarank_core.model.folder import ONNX_FILE
from metarank_core.model.predictor import Tested
from metarank_core.progress import Progress
from metarank_core.ranking.choices import is_recipe_stated, recipes_for
from metarank_core.ranking.request import Limits
from metarank_core.ranking.scoring import VIEW_SAMPLE, Scorer
from metarank_core.recipe import View
from metarank_core.samples import FIRST_SAMPLE, QUICK_SIDE
from metarank_core.selection.planning.costs import Costs, Speed
from metarank_core.selection.planning.planner import MIN_GAIN, PROBING_SHARE
from metarank_core.settings import Settings
from metarank_core.trials import reading
from metarank_core.trials.card import write_result
from metarank_core.trials.clock import Clock
from metarank_core.trials.data import TrialData
from metarank_core.trials.opening import READING_SHARE, Opened, opened, side_for
from metarank_core.trials.output import Output
from metarank_core.trials.records import entry_of, stored_trial
from metarank_core.trials.result import TrainResult
from metarank_core.zoo.resolve import default_zoo
from metarank_core.zoo.spec import ModelSpec

# The share of the budget by which testing may run over, rather than leave a few images out.
OVERTIME = 0.04
# Exporting a network takes about as long as loading it this many times.
EXPORT_LOADS = 8
# Without splits, up to this many images are too few to set a fifth aside for good.
MAX_USED_WHOLE = 500


@dataclass
class Job:
    store: Store
    dataset: Dataset
    limits: Limits
    settings: Settings
    clock: Clock
    folder: Path
    onnx: bool
    progress: Progress

    def run(self, specs: Sequence[ModelSpec], larger: Sequence[ModelSpec]) -> TrainResult:
        """The `larger` models may be tried too, but never first."""
        snapshot = answering_snapshot(self.store, None)
        allowed = {spec.identity: spec for spec in specs if not self.limits.broken_by(spec)}
        rate = nominal_speed(working_device(self.settings.device))
        speeds = {spec.identity: Speed.nominal(spec, rate) for spec in (*specs, *larger)}
        with closing(reading.ShrunkCopies(self.dataset, side_for(specs))) as copies:
            pilot = reading.read_pilot(copies)
            self.progress("Starting", 1, 1)
            # There is no use in reading more images than a typical candidate can see.
            seen = self.clock.left / statistics.median(speeds[model].at(QUICK_SIDE) for model in allowed)
            count = min(READING_SHARE * self.clock.left / pilot.seconds, seen)
            read = opened(copies, pilot, specs, count, self.progress)
            fitted = fitted_selector(self.store, snapshot, self.settings, without=dataset_key(read.splits.keys))
            deployed_on = EXPORTED if self.onnx else self.settings.device
            candidates = Candidates(allowed, fitted.selector.fused, self.limits, deployed_on, self.clock)
            scorer = self._scorer(pilot)
            data = self._trial_data(read, copies, pilot, candidates, scorer)
            costs = Costs(speeds, pilot.decoding, len(data.pictures), data.least_images, len(read.splits.test))
            if scorer and len(allowed) > 1:
                candidates.probe(scorer, data.view, set(read.splits.test), costs)
            output = Output(data, self.folder, copies)
            recipes = recipes_for(self.settings)
            is_stated = is_recipe_stated(self.settings)
            search = Search(output, candidates, fitted.forecaster, costs, self.clock, recipes, is_stated)
            search.save_first_model()
            candidates.specs |= {spec.identity: spec for spec in larger if not self.limits.broken_by(spec)}
            notes = self._improve(search)
            notes += self._add_to_history(search, read)
            tested = self._tested(output, read)
            caveats = list(read.caveats)
            if is_stated and not search.has_run_a_recipe:
                caveats.append("The recipe was not run: that needs a longer budget, or enough images to validate on.")
            notes = [*read.splits.notes, *self.dataset.warnings, *candidates.notes, *notes]
            result = output.conclude(tested, self.clock.spent, caveats, notes)
        return self._with_deployment(result, output, pilot.images)

    def _scorer(self, pilot: reading.Pilot) -> Scorer | None:
        """That of a recommendation, for what one has stored. None if reading its sample would take too long."""
        if FIRST_SAMPLE * pilot.seconds > PROBING_SHARE * self.clock.left:
            return None
        return Scorer(self.store, self.dataset, self._extractors(), self.settings.view)

    def _extractors(self) -> ExtractorPool:
        """An export computes in float32, so its model is not fitted in int8."""
        return ExtractorPool(self.settings.precision, self.settings.device, int8=not self.onnx)

    def _trial_data(
        self,
        read: Opened,
        copies: reading.ShrunkCopies,
        pilot: reading.Pilot,
        candidates: Candidates,
        scorer: Scorer | None,
    ) -> TrialData:
        def stored(spec: ModelSpec) -> Mapping[Picture, Outputs]:
            with suppress(InputError, StoreError):  # too few images for a sample, or no store
                return scorer.stored_outputs(spec) if scorer else {}
            return {}

        settings = self.settings
        if not (scorer and read.is_whole and "test" in self.dataset.splits):
            # No choice may rest on images that were held out as the test split.
            training = reading.Subset(copies, {"train": [*read.splits.train, *read.splits.validation]})
            viewer = Scorer(self.store, training, self._extractors())
        else:
            viewer = scorer
        return TrialData(
            read.dataset,
            read.splits,
            self._view(viewer, pilot, candidates) if settings.view == "auto" else settings.view,
            copies.side,
            objective=settings.objective,
            precision=settings.precision,
            device=settings.device,
            int8=not self.onnx,
            learnt=read.learnt,
            stored=stored,
            progress=self.progress,
        )

    def _view(self, scorer: Scorer, pilot: reading.Pilot, candidates: Candidates) -> View:
        """As a recommendation chooses it, or the whole image if there is no time to find out."""
        encoder = default_zoo()[meta.ENCODER]
        speed = Speed.nominal(encoder, nominal_speed(working_device(self.settings.device)))
        if VIEW_SAMPLE * (pilot.seconds + 2 * speed.at(QUICK_SIDE)) > PROBING_SHARE / 3 * self.clock.left:
            return "whole"
        try:
            candidates.download(encoder)
            return scorer.view
        except InputError, OSError:  # no encoder, no store, or too few images to compare the views on
            return "whole"

    def _improve(self, search: Search) -> list[str]:
        """Gives a note if it leaves much of the time unused."""
        clock = self.clock
        assert search.output.best
        loading = search.costs.speeds[search.output.best.spec.identity].loading
        clock.budget -= min(EXPORT_LOADS * loading, clock.left / 2) * self.onnx
        search.improve()
        # An export, and a stated recipe's model, are one plain network.
        if not (self.onnx or search.is_stated):
            search.blend(OVERTIME * clock.budget)
        best = search.output.best.spec
        unused = clock.left - search.costs.testing(best.identity, best.preprocessing.size)
        if search.is_stated or unused < PROBING_SHARE * clock.budget:
            return []
        return [f"Stopped {unused:.0f} s early: no trial that fits in that time should add {MIN_GAIN:g} points."]

    def _add_to_history(self, search: Search, read: Opened) -> list[str]:
        """Before the test, which chooses nothing. Gives a note if the store refuses."""
        if read.learnt:
            return []
        data = search.output.data
        entry = entry_of(data)
        records = [
            stored_trial(entry.key, spec, recipe, trial, data)
            for spec, recipe, trial in search.finished
            if trial.head_images
        ]
        try:
            contribute(self.store, f"train {entry.name}", [entry], {planned_trial_path(each): each for each in records})
        except (InputError, StoreError) as error:
            return [f"The trials did not enter the history: {cause_of(error)}"]
        return []

    def _tested(self, output: Output, read: Opened) -> Tested:
        assert output.best
        is_small = self.dataset.splits.keys() == {"train"} and read.dataset.picture_count <= MAX_USED_WHOLE
        if is_small and output.best.frozen and read.dataset.picture_count == self.dataset.picture_count:
            return output.test_and_refit()
        return output.test(reading.shuffled(read.splits.test), self.clock.deadline + OVERTIME * self.clock.budget)

    def _with_deployment(self, result: TrainResult, output: Output, images: Sequence[Image.Image]) -> TrainResult:
        """With the export, and the latency of what will be deployed."""
        changes: dict[str, Any] = {}
        if self.onnx:
            self.progress("Exporting", 0, 1)
            changes = _exported(output, images, result) | {"seconds": round(self.clock.spent, 1)}
        elif self.limits.max_latency_ms:
            assert output.best
            changes = {"latency_ms": sum(latency_ms(spec, self.settings.device) for spec in output.best.networks)}
        if changes:
            result = result.model_copy(update=changes)
            write_result(self.folder, result)
        return result


def _exported(output: Output, images: Sequence[Image.Image], result: TrainResult) -> dict[str, Any]:
    from metarank_core.model.export import export_onnx

    path = output.folder / ONNX_FILE
    try:
        export_onnx(output.saved_model(), images, path)
    except Exception as error:
        return {"notes": [f"The model is saved, but could not be exported to ONNX: {cause_of(error)}", *result.notes]}
    assert output.best
    return {"onnx": str(path), "latency_ms": onnx_latency_ms(str(path), output.best.spec)}
