"""Spend the time where it pays: on the frozen model first, and then on more pixels, on fine-tuning, or on neither."""

import logging
import math
import time
from dataclasses import dataclass

from metarank_core.finetune.evaluation import Evaluation
from metarank_core.jobs.train.favourites import Favourites, Speed
from metarank_core.jobs.train.prospects import DECISIVE_HEADROOM, Option, Prospects
from metarank_core.jobs.train.tuning import Timetable, fine_tune
from metarank_core.recipe import Objective
from metarank_core.samples import FIRST_SAMPLE, QUICK_SIDE
from metarank_core.trials.clock import Clock
from metarank_core.trials.failures import ModelFailure
from metarank_core.trials.frozen import FIRST_ROWS, MIN_ROWS, Extraction, FrozenModel
from metarank_core.trials.result import Trial
from metarank_core.trials.trials import Candidate, Trials
from metarank_core.zoo.spec import ModelSpec

# Of the spare time: the most for the first frozen model, and what counts as so little that it needs no deciding.
FIRST_SHARE, CHEAP_SHARE = 0.75, 0.2
# If the first frozen model would take longer than this, one on fewer pictures is saved before it.
LONGEST_WITHOUT_MODEL, EARLY_ROWS = 40, 256
# More pixels are worth another pass if a side grows by this factor.
MIN_ENLARGEMENT = 1.2
# More images are worth another fit if their number grows by this factor.
MIN_ROW_GROWTH = 1.2
# In points of headroom. Below the first, fine-tuning is not tried. Below the second, more pixels come before it.
# From there to a decisive headroom, what they add is measured.
MIN_HEADROOM, LARGE_HEADROOM = 1.0, 5.0
# On fewer validation images, a much worse model often ties with a better one.
MIN_IMAGES_FOR_A_TIE = 30
# A run that draws fewer pictures does not help.
MIN_DRAWS = 400
# Saving a model, loading it again and writing its figures take about as long as loading it this many times.
LOADS_AFTER_TRIAL = 4

logger = logging.getLogger(__name__)


@dataclass
class Search:
    """`tested` pictures must still go through the best model before the clock runs out.

    `side` is the shorter side of a typical picture.
    """

    trials: Trials
    favourites: Favourites
    clock: Clock
    tested: int
    side: float
    # The best out-of-fold figure of a frozen model.
    _to_beat: float = 0
    # Of the frozen model that was saved last: its features, and the seconds that fitting and saving it took.
    _best_extraction: Extraction | None = None
    _fitting: float = 0

    def run(self, spec: ModelSpec) -> None:
        self._explore(spec)
        self._learn_from_more()

    def _explore(self, spec: ModelSpec) -> None:
        trials, small = self.trials, spec.seeing(self.trials.data.view, QUICK_SIDE)
        frozen, fitting = self._first_frozen(small)
        rows = len(frozen.rows.labels)
        is_asked_for = bool(trials.settings.stated_recipe)
        if self._spare(small) < fitting + (0 if is_asked_for else MIN_DRAWS * self._seconds(small)):
            return
        prospects = Prospects.of(spec, frozen, len(trials.pictures), self._has_detail)
        logger.info("%s has %.1f points of headroom, with %.0f s left", spec.name, prospects.headroom, self.clock.left)
        if not is_asked_for and (larger := self._largest(spec, small, rows, fitting)):
            self._try_more_pixels(prospects, larger, fitting)
        if not trials.held_out[:rows].any():
            return

        option = self._best_option(prospects)
        # A fine-tuning that cannot see every image once is less sure to gain than the frozen model is from the rest.
        if not is_asked_for and option.effort.draws < len(trials.pictures):
            self._learn_from_more()
            option = self._best_option(prospects)
        is_promising = prospects.headroom >= MIN_HEADROOM and option.expected > self._to_beat + MIN_HEADROOM / 2
        if option.effort.draws >= (1 if is_asked_for else MIN_DRAWS) and (is_asked_for or is_promising):
            self._fine_tune(option)

    def _best_option(self, prospects: Prospects) -> Option:
        return prospects.best_option(self.trials.data.view, self._seconds, lambda each: self._timetable(each).learning)

    def _learn_from_more(self) -> None:
        """Give a frozen winner the images that it has not seen, as far as the time that is left allows."""
        best, extraction = self.trials.best, self._best_extraction
        if not (best and best.frozen and extraction):
            return
        # A larger fit takes about as long for each row, since it is made once and not twice.
        fitting = self._fitting / extraction.count
        seconds = self._seconds(best.spec)
        affordable = (FIRST_SHARE * self._spare(best.spec) + extraction.count * seconds) / (seconds + fitting)
        rows = min(int(affordable), extraction.capacity)
        if rows > extraction.count and rows >= min(MIN_ROW_GROWTH * extraction.count, extraction.capacity):
            self._freeze(extraction, rows, time.monotonic() + self._spare(best.spec) - rows * fitting)

    @property
    def _has_detail(self) -> bool:
        """Whether the pictures have more to show than the first frozen model saw, or as much.

        Enlarging smaller ones can help a frozen model, but the same time helps more as steps of fine-tuning.
        """
        return self.side >= QUICK_SIDE

    def _seconds(self, spec: ModelSpec) -> float:
        """For a picture, without gradients."""
        return self.favourites.speeds[spec.identity].at(spec)

    def _spare(self, spec: ModelSpec) -> float:
        """The seconds for a trial of this model, if either it or the best one so far is tested afterwards."""
        specs = [spec, *([best.spec] if (best := self.trials.best) else [])]
        loading = max(self.favourites.speeds[each.identity].loading for each in specs)
        return self.clock.left - self.tested * max(map(self._seconds, specs)) - LOADS_AFTER_TRIAL * loading

    def _first_frozen(self, spec: ModelSpec) -> tuple[FrozenModel, float]:
        """Also gives the seconds that it took besides running the network."""
        extraction, rows = self.trials.extraction(spec), min(len(self.trials.pictures), FIRST_ROWS)
        began, seconds = time.monotonic(), FIRST_SHARE * self._spare(spec)
        if not self.trials.best and min(rows * self._seconds(spec), seconds) > LONGEST_WITHOUT_MODEL:
            self._freeze(extraction, EARLY_ROWS, began + seconds)
        frozen = self._freeze(extraction, rows, began + seconds)
        return frozen, max(time.monotonic() - began - extraction.count * self._seconds(spec), 0)

    def _freeze(self, extraction: Extraction, rows: int, deadline: float) -> FrozenModel:
        trials, objective, spec = self.trials, self.trials.settings.objective, extraction.spec
        began, known = time.monotonic(), extraction.count
        candidate = trials.freeze(extraction, rows, deadline)
        trials.tried.append(candidate.trial)
        frozen, best, speeds = candidate.frozen, trials.best, self.favourites.speeds
        assert frozen
        if extraction.count > 2 * MIN_ROWS:
            speeds[spec.identity] = Speed(
                speeds[spec.identity].loading, extraction.seconds_per_picture, spec.preprocessing.size
            )
        if best is None or best.spec == spec:
            is_better = True
        elif best.frozen:
            is_better = is_better_out_of_fold(frozen.out_of_fold, best.frozen.out_of_fold, objective)
        else:
            is_better = should_replace(candidate, best, objective)
        if is_better:
            trials.keep(candidate, frozen.save)
            self._to_beat = frozen.value
            self._best_extraction = extraction
            self._fitting = max(time.monotonic() - began - (extraction.count - known) * self._seconds(spec), 0)
        return frozen

    def _largest(self, spec: ModelSpec, small: ModelSpec, rows: int, fitting: float) -> ModelSpec | None:
        """The model at the largest size at which there is time for the same pictures again."""
        least = math.ceil(MIN_ENLARGEMENT * small.preprocessing.size)
        for side in range(spec.preprocessing.size, least - 1, -spec.size_step):
            larger = spec.seeing(self.trials.data.view, side)
            if rows * self._seconds(larger) + fitting < self._spare(larger):
                return larger
        return None

    def _try_more_pixels(self, prospects: Prospects, larger: ModelSpec, fitting: float) -> None:
        frozen, extraction = prospects.frozen, self.trials.extraction(larger)
        rows, seconds = len(frozen.rows.labels), self._seconds(larger)
        is_cheap = (rows + self.tested) * seconds < CHEAP_SHARE * self._spare(frozen.spec)
        if is_cheap or self._pixels_come_first(prospects, extraction):
            sharper = self._freeze(extraction, rows, time.monotonic() + self._spare(larger) - fitting / 2)
            prospects.note_gain(larger, sharper.value - frozen.value)

    def _pixels_come_first(self, prospects: Prospects, extraction: Extraction) -> bool:
        frozen, headroom = prospects.frozen, prospects.headroom
        if not self._has_detail:
            return headroom < MIN_HEADROOM
        if not LARGE_HEADROOM <= headroom < DECISIVE_HEADROOM:
            return headroom < LARGE_HEADROOM
        extraction.extend(FIRST_SAMPLE, self.clock.deadline)
        rows = (self.trials.rows(extraction), frozen.rows[: extraction.count])
        more, fewer = (each.fit(frozen.classifier.views)[1].smooth_value(each.objective) for each in rows)
        logger.info("%d pixels add %.1f points", extraction.spec.preprocessing.size, more - fewer)
        prospects.note_gain(extraction.spec, more - fewer)
        return more - fewer > headroom

    def _timetable(self, spec: ModelSpec) -> Timetable:
        return Timetable.of(self.trials, self._spare(spec), self._seconds(spec))

    def _fine_tune(self, option: Option) -> None:
        trials, spec, best, expected = self.trials, option.effort.spec, self.trials.best, min(option.expected, 100)
        assert best
        try:
            candidate, model = fine_tune(trials, option, self._timetable(spec))
            trial = candidate.trial
            if should_replace(candidate, best, trials.settings.objective):
                trials.keep(candidate, model.save)
                self._to_beat = expected
            else:
                trial = trial.model_copy(update={"note": f"{trial.note} It did not beat the best model so far."})
        except ModelFailure as error:
            logger.info("Fine-tuning failed", exc_info=True)
            note = f"It failed: {error}"
            trial = Trial(model=spec.name, kind="finetuned", size=spec.preprocessing.size, note=note)
        trials.tried.append(trial)


def is_better_out_of_fold(ours: Evaluation, theirs: Evaluation, objective: Objective) -> bool:
    """On the images that both frozen models have, which are the first of the same order."""
    shared = slice(min(len(ours), len(theirs)))
    return ours[shared].smooth_value(objective) > theirs[shared].smooth_value(objective)


def should_replace(candidate: Candidate, best: Candidate, objective: Objective) -> bool:
    """Only if it is at least as good on the same validation images."""
    if (paired := candidate.paired_with(best)) is None:
        return False
    ours, theirs = (each.sort_key(objective) for each in paired)
    # A fine-tuned model is less confident than a frozen one that is as accurate, so probabilities are a last resort.
    if best.frozen and not candidate.frozen and len(paired[0]) >= MIN_IMAGES_FOR_A_TIE:
        return ours[0] >= theirs[0]
    return ours > theirs
