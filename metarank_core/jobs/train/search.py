"""Run the trials that the planner chooses, until the time is spent or nothing more would pay."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from metarank_core.errors import InputError, cause_of
from metarank_core.jobs.train.candidates import Candidates
from metarank_core.portfolio import FIRST_RECIPE, PORTFOLIO
from metarank_core.recipe import Recipe, Training
from metarank_core.samples import QUICK_SIDE
from metarank_core.selection.planning.costs import LOADS, Costs, Way, ways_of
from metarank_core.selection.planning.forecast import Forecaster, Result, Study, Traits
from metarank_core.selection.planning.planner import Option, Planner
from metarank_core.trial import Trial
from metarank_core.trials.blending import blended, blended_with_depths
from metarank_core.trials.candidate import Candidate
from metarank_core.trials.clock import Clock
from metarank_core.trials.data import MIN_IMAGES
from metarank_core.trials.extraction import Extraction
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.output import Output
from metarank_core.trials.running import Allowance, run_trial
from metarank_core.zoo.spec import ModelSpec

logger = logging.getLogger(__name__)


@dataclass
class Search:
    """With `is_stated`, the first model gets one of the `recipes`, whatever that should add, and no more."""

    output: Output
    candidates: Candidates
    forecaster: Forecaster
    costs: Costs
    clock: Clock
    recipes: Mapping[str, Recipe]
    is_stated: bool
    # Of the trials that ran to their end, with their models and the names of their recipes.
    finished: list[tuple[ModelSpec, str, Trial]] = field(default_factory=list)
    # The best of each kind.
    _leaders: dict[str, Candidate] = field(default_factory=dict)
    # The models whose speed is measured, and those that have failed or break a limit.
    _timed: set[str] = field(default_factory=set)
    _dropped: set[str] = field(default_factory=set)
    # By model, the smallest size at which it is too slow.
    _too_slow: dict[str, int] = field(default_factory=dict)
    # By model and recipe, the images that it was tried with.
    _tried: dict[tuple[str, str], float] = field(default_factory=dict)

    def save_first_model(self) -> None:
        data = self.output.data
        while not self.output.best:
            specs = [spec for spec in self.candidates.in_order() if spec.identity not in self._dropped]
            ways = ways_of(specs, {FIRST_RECIPE: PORTFOLIO[FIRST_RECIPE]}, len(data.pictures))
            if not ways:
                raise InputError(f"No model could be trained within the limits. {' '.join(self.candidates.notes)}")
            if not (option := self.costs.first_option(ways, self.clock.left)):
                raise InputError(
                    f"The budget is too short for any model on this machine to learn {len(data.sizes):,} classes. "
                    f"Give at least {2 * (self.clock.spent + self.costs.shortest(ways)):.0f}s."
                )
            if self._is_ready(option):
                tested = self.costs.affordable_test(option.setup.model, option.setup.size, self.clock.left)
                if self._run(option, PORTFOLIO[FIRST_RECIPE]):
                    self.costs.test_images = tested

    def improve(self) -> None:
        while option := self._next_option():
            if self._is_ready(option) and self._run(option, self.recipes[option.recipe]) and self.is_stated:
                break

    @property
    def has_run_a_recipe(self) -> bool:
        return any(recipe in self.recipes for _, recipe, _ in self.finished)

    def blend(self, overtime: float) -> None:
        """Offer the best fine-tuned model with its own depths, and with the best frozen model."""
        if not (finetuned := self._leaders.get("finetuned")):
            return
        data = self.output.data
        frozen = self._leaders["frozen"]
        blends = [blended_with_depths(finetuned, self._frozen_views(finetuned.spec), data)]
        if self._can_run_both(finetuned.spec, frozen.spec, self.clock.left + overtime):
            blends.append(blended(finetuned, frozen, data))
        for blend in filter(None, blends):
            try:
                self.output.offer(blend)
            except ModelFailure as error:
                self.candidates.notes.append(f"A blend could not be saved: {error}")

    def _can_run_both(self, first: ModelSpec, second: ModelSpec, seconds: float) -> bool:
        # A folder holds no code, and `load` takes only one module.
        if first.module or second.module:
            return False
        testing = sum(self.costs.testing(spec.identity, spec.preprocessing.size) for spec in (first, second))
        return testing < seconds and not self.candidates.broken_limit(first, second)

    def _frozen_views(self, spec: ModelSpec) -> Sequence[int]:
        """Those that the model's classifier chose, or would choose, without fine-tuning."""
        for own, _, trial in reversed(self.finished):
            if own.identity == spec.identity and trial.kind == "frozen":
                return trial.recipe["views"]
        data = self.output.data
        extraction = data.frozen_extraction(spec.seeing(data.view, QUICK_SIDE))
        extraction.extend(0, least=data.least_images)
        return data.rows(extraction).fit()[0].views

    def _next_option(self) -> Option | None:
        data = self.output.data
        best = self.output.best
        assert best
        results = [Result.held_out(spec.identity, trial, data.baseline) for spec, _, trial in self.finished]
        traits = Traits.of(data.typical_side, results[0], self.finished[0][2].last_layer)
        study = Study(traits, self.candidates.scores(), results)
        leading = Result.held_out(best.spec.identity, best.trial, data.baseline)
        planner = Planner(self.forecaster, study, leading, len(data.splits.validation))
        if not self.is_stated:
            return planner.next_option(self._options, self.clock.left)
        options = [each for each in self._options(self.clock.left) if each.setup.model == best.spec.identity]
        return options[int(planner.gains(options).argmax())] if options else None

    def _options(self, seconds: float) -> Sequence[Option]:
        data = self.output.data
        best = self.output.best
        assert best
        specs = [spec for identity, spec in self.candidates.specs.items() if identity not in self._dropped]
        ways = [way for way in ways_of(specs, self.recipes, len(data.pictures)) if self._is_open(way)]
        leading = Result.held_out(best.spec.identity, best.trial, data.baseline).setup
        options = self.costs.options(ways, seconds, leading, self.finished[0][2].pictures)
        return [each for each in options if each.setup.images > self._tried.get((each.setup.model, each.recipe), 0)]

    def _is_open(self, way: Way) -> bool:
        """Without validation images, no fine-tuned model could show that it is better."""
        is_comparable = not way.samples or bool(self.output.data.splits.validation)
        return is_comparable and way.size < self._too_slow.get(way.model, math.inf)

    def _is_ready(self, option: Option) -> bool:
        """False if looking at its model has changed what is known, so that the planner should choose again."""
        spec = self.candidates.specs[option.setup.model]
        if spec.identity not in self._timed:
            try:
                self._time(spec)
            except Exception as error:
                self._drop(spec, f"was passed over: {error if isinstance(error, ModelFailure) else cause_of(error)}")
            return False
        size = option.setup.size
        if size > spec.preprocessing.size and self.candidates.broken_limit(spec.resized(self.output.data.view, size)):
            self._too_slow[spec.identity] = size
            return False
        return True

    def _time(self, spec: ModelSpec) -> None:
        """On its first images, whose features are then at hand."""
        self.candidates.download(spec)
        if broken := self.candidates.broken_limit(spec):
            raise InputError(f"it takes {broken}.")
        data = self.output.data
        quick = spec.seeing(data.view, QUICK_SIDE)
        began = time.monotonic()
        extraction = data.frozen_extraction(quick)
        extraction.extractor.load()
        loading = time.monotonic() - began
        extraction.extend(MIN_IMAGES)
        self.costs.speeds[spec.identity] = self.costs.speeds[spec.identity]._replace(loading=loading)
        self._note_speed(spec, extraction)
        self._timed.add(spec.identity)

    def _note_speed(self, spec: ModelSpec, extraction: Extraction) -> None:
        size = extraction.extractor.spec.preprocessing.size
        self.costs.extracted[spec.identity, size] = extraction.count
        if seconds := extraction.seconds_per_picture:
            self.costs.note_speed(spec.identity, size, seconds, also_for_others=not self._timed)

    def _run(self, option: Option, recipe: Recipe) -> bool:
        """Whether it ended in a model."""
        logger.info("With %.0f s left: %s", self.clock.left, option)
        data = self.output.data
        setup = option.setup
        spec = self.candidates.specs[setup.model]
        self._tried[setup.model, option.recipe] = math.inf if setup.samples else setup.images
        training = Training.of(option.recipe, recipe, data.objective, len(data.pictures))
        try:
            candidate = run_trial(spec, training, data, self._allowance(option))
            if candidate.evaluation.diverged:
                raise ModelFailure("it diverged.")
            self.output.offer(candidate)
        except ModelFailure as error:
            logger.info("The trial failed", exc_info=True)
            kind = "finetuned" if setup.samples else "frozen"
            self.output.tried.append(Trial(model=spec.name, kind=kind, size=setup.size, note=f"It failed: {error}"))
            self._drop(spec, f"failed: {error}")
            return False
        self.finished.append((spec, option.recipe, candidate.trial))
        leader = self._leaders.get(candidate.trial.kind)
        if not leader or candidate is self.output.best or candidate.replaces(leader, data.objective):
            self._leaders[candidate.trial.kind] = candidate
        if candidate.frozen:
            self._note_speed(spec, data.frozen_extraction(candidate.spec))
            self._forget_beaten_features()
        return True

    def _allowance(self, option: Option) -> Allowance:
        """A fine-tuning that is faster than planned trains for longer, and then fits its head to more images."""
        setup = option.setup
        saving = self.costs.speeds[setup.model].loading * (LOADS - 2)
        ends = time.monotonic() + option.most_seconds - saving
        if not setup.samples:
            return Allowance(ends=ends, images=setup.images)
        head = setup.head_images * self.costs.image(setup.model, setup.size) + self.costs.speeds[setup.model].loading
        return Allowance(ends - head, ends)

    def _forget_beaten_features(self) -> None:
        """A few at the quick size stay, for a fine-tuning's first head."""
        leader = self._leaders["frozen"].spec
        extractions = self.output.data.extractions
        for (model, size), extraction in list(extractions.items()):
            is_quick = size == self.candidates.specs[model].seeing("whole", QUICK_SIDE).preprocessing.size
            is_small = is_quick and extraction.count <= self.finished[0][2].pictures
            if not is_small and (model, size) != (leader.identity, leader.preprocessing.size):
                del extractions[model, size]
                self.costs.extracted.pop((model, size), None)

    def _drop(self, spec: ModelSpec, reason: str) -> None:
        self._dropped.add(spec.identity)
        self.candidates.notes.append(f"{spec.name} {reason}")
