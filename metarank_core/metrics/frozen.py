"""What a frozen model achieves on a dataset, and what its mistakes say about the labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple, Self, get_args

import numpy as np

from metarank_core.metrics.arrays import Floats, Indices, softmax
from metarank_core.metrics.classifier import Array, fit_classifier
from metarank_core.metrics.objectives import guessing_value, interval, objective_value, prior_logits
from metarank_core.recipe import Objective

# Standard errors above chance that count as beating it: noise gets there about once in 200 times.
SIGNIFICANT_ERRORS = 2.6
# Left-out rows judge one another, so their verdicts vary more than independent ones would.
LEFT_OUT_INFLATION = 1.25
# A left-out row looks mislabelled if another class is this likely, and its own is not.
SURE, UNLIKELY = 0.9, 0.03
# Points by which held-out rows trail left-out ones before that is worth saying.
FAR_BELOW = 8.0
CURVE_SHARES = (0.25, 0.5)


class Rows(NamedTuple):
    """A sample of one split. `sizes` are those of the whole split's classes."""

    views: Sequence[Array]
    labels: Sequence[str]
    groups: Sequence[str]
    sizes: Mapping[str, int]


class Figure(NamedTuple):
    """In percent, with a 90% interval, and what guessing scores among the same classes."""

    value: float
    low: float
    high: float
    guess: float

    @property
    def skill(self) -> float:
        """0 for guessing, and 1 for no mistake."""
        return (self.value - self.guess) / max(100 - self.guess, 1e-9)


@dataclass(frozen=True)
class Frozen:
    """What a forecast needs of a measurement, and what a history keeps of it."""

    # Skills on left-out training rows and on held-out ones, NaN if there are none. Both 0 if guessing is as good.
    left_out: float
    held_out: float
    # The left-out skill with about half of the training rows. NaN if they are too few to halve.
    halved: float
    # The upper end of the skill's interval.
    high: float
    # The shares of the training rows and of the classes that were used.
    picture_share: float
    class_share: float
    # What guessing scores on the whole dataset, in percent.
    baseline: float

    def figures(self, objective: Objective) -> dict[str, float]:
        return {f"{objective}:{name}": value for name, value in vars(self).items() if not np.isnan(value)}

    @classmethod
    def of(cls, figures: Mapping[str, float]) -> Self:
        return cls(**{field.name: figures.get(field.name, np.nan) for field in fields(cls)})


@dataclass(frozen=True)
class Measurement:
    pictures: int
    classes: int
    # Of the whole splits: the sizes of the training classes, and of those in the split that judges.
    sizes: Floats
    judged_sizes: Floats
    left_out: dict[Objective, Figure]
    # Left out too, with the last layer's features alone. In percent.
    last_layer: dict[Objective, float]
    # Empty without held-out rows.
    held_out: dict[Objective, Figure]
    held_out_pictures: int
    beats_guessing: bool
    # The left-out figures by the number of training rows, fewest first.
    curve: dict[int, dict[Objective, Figure]]
    # A row, the class that it looks like, and that class's probability. The surest first.
    suspects: list[tuple[int, str, float]]

    def figure(self, objective: Objective) -> Figure:
        return (self.held_out or self.left_out)[objective]

    def held_out_differs(self, objective: Objective) -> bool:
        """By balanced accuracy too, since other class shares alone can change the accuracy."""
        goals: tuple[Objective, ...] = (objective, "balanced_accuracy")
        pairs = [(self.left_out[goal], self.figure(goal)) for goal in goals]
        return all(ours.low > theirs.high and ours.value > theirs.value + FAR_BELOW for ours, theirs in pairs)

    def summary(self, objective: Objective) -> Frozen:
        figure = self.figure(objective)
        return Frozen(
            left_out=self.left_out[objective].skill * self.beats_guessing,
            held_out=figure.skill * self.beats_guessing if self.held_out else np.nan,
            halved=[*self.curve.values()][-2][objective].skill if len(self.curve) > 1 else np.nan,
            high=figure._replace(value=figure.high).skill,
            picture_share=self.pictures / self.sizes.sum(),
            class_share=min(1, self.classes / (self.sizes > 1).sum()),
            baseline=guessing_value(objective, self.sizes, self.judged_sizes),
        )


def measure(training: Rows, held_out: Rows | None) -> Measurement:
    classes, labels = np.unique(training.labels, return_inverse=True)
    groups, sizes = np.asarray(training.groups), _sizes(training, classes)
    classifier, logits = fit_classifier(training.views, labels, groups)

    def figures(logits: Floats, labels: Indices, groups: Array, judged: Floats) -> dict[Objective, Figure]:
        found, judged = {}, judged * (np.bincount(labels, minlength=len(classes)) > 0)
        for goal in get_args(Objective):
            value = objective_value(goal, labels, (logits + prior_logits(goal, sizes)).argmax(axis=1), judged)
            bounds = interval(goal, value, labels, judged, groups)
            found[goal] = Figure(value, *bounds, guessing_value(goal, sizes, judged))
        return found

    left_out = figures(logits, labels, groups, sizes)
    last_layer = left_out
    if classifier.views != (0,):
        last_layer = figures(fit_classifier(training.views, labels, groups, [0])[1], labels, groups, sizes)
    beats_guessing = learns = errors_above_chance(logits, labels, groups) > SIGNIFICANT_ERRORS * LEFT_OUT_INFLATION
    held_out_figures = {}
    if held_out:
        judged = classifier.logits(held_out.views), classes.searchsorted(held_out.labels), np.asarray(held_out.groups)
        held_out_figures = figures(*judged, _sizes(held_out, classes))
        # A few held-out rows can fail to show what was learnt without showing that it is of no use.
        ours, theirs = left_out["balanced_accuracy"], held_out_figures["balanced_accuracy"]
        may_carry_over = theirs._replace(value=theirs.high).skill > ours.skill / 2
        beats_guessing = errors_above_chance(*judged) > SIGNIFICANT_ERRORS or (learns and may_carry_over)

    curve = {}
    for rows in filter(np.any, (_share_of_each_class(labels, groups, share) for share in CURVE_SHARES)):
        smaller, inside = fit_classifier(
            [view[rows] for view in training.views], labels[rows], groups[rows], classifier.views
        )
        everywhere = smaller.logits(training.views)
        everywhere[rows] = inside
        curve[int(rows.sum())] = figures(everywhere, labels, groups, sizes)
    curve[len(labels)] = left_out

    chances = softmax(logits + np.log(sizes))
    wrong = np.flatnonzero((chances.max(axis=1) > SURE) & (chances[np.arange(len(labels)), labels] < UNLIKELY))
    # Without anything learnt, every picture of a rare class is a confident error.
    wrong = wrong[softmax(logits[wrong]).max(axis=1, initial=0) > SURE] if learns and len(wrong) else wrong[:0]
    suspects = [(int(row), str(classes[chances[row].argmax()]), float(chances[row].max())) for row in wrong]
    return Measurement(
        pictures=len(labels),
        classes=len(classes),
        sizes=_sizes(training, list(training.sizes)),
        judged_sizes=_sizes(held_out or training, list(training.sizes)),
        left_out=left_out,
        last_layer={goal: figure.value for goal, figure in last_layer.items()},
        held_out=held_out_figures,
        held_out_pictures=len(held_out.labels) if held_out else 0,
        beats_guessing=bool(beats_guessing),
        curve=curve,
        suspects=sorted(suspects, key=lambda suspect: -suspect[2]),
    )


def errors_above_chance(logits: Floats, labels: Indices, groups: Array) -> float:
    """How far the classes' mean recall is above that of the same predictions, dealt at random among the groups."""
    predictions, classes = logits.argmax(axis=1), logits.shape[1]
    counts = np.bincount(labels, minlength=classes)
    present = counts > 0
    recalls = np.bincount(labels, labels == predictions, classes)[present] / counts[present]
    # Each class weighs the same in how often a class is predicted, as it does in the mean recall.
    rates = np.bincount(predictions, 1 / counts[labels], classes)[present] / present.sum()
    # A class that is hardly ever predicted is given the usual variance, or one lucky hit would be decisive.
    variances = np.maximum(rates * (1 - rates), (1 - 1 / classes) / classes)
    cells, sizes = np.unique([labels, np.unique(groups, return_inverse=True)[1]], axis=1, return_counts=True)
    independent = counts[present] ** 2 / np.bincount(cells[0], sizes**2, classes)[present]
    return float((recalls - rates).sum() / np.sqrt((variances / independent).sum()))


def _sizes(rows: Rows, classes: Iterable[str]) -> Floats:
    return np.array([rows.sizes.get(name, 0) for name in classes], dtype=float)


def _share_of_each_class(labels: Indices, groups: Array, share: float) -> Array:
    """The first rows of each class, with their whole groups. None, if two of each are far above the share."""
    kept = np.zeros(len(labels), dtype=bool)
    for rows in (np.flatnonzero(labels == label) for label in range(labels.max() + 1)):
        own = list(dict.fromkeys(groups[rows]))
        kept |= np.isin(groups, own[: max(2, round(share * len(own)))])
    return kept & (kept.mean() < 1.5 * share)
