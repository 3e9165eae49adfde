"""What a trial will reach, from the history's trials and from those that are finished on this dataset.

In logits of skill, a result is a linear function of the trial's setup. The history gives the usual slopes, and each
dataset has its own around them, so a finished trial informs the forecasts of all those that resemble it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from metarank_core.samples import QUICK_SIDE
from metarank_core.selection.arrays import SKILL_MARGIN, Flags, Floats, inverse_logit, logit
from metarank_core.trial import Trial
from metarank_core.zoo.catalogue import is_listed_with_batch_norm
from metarank_core.zoo.spec import LARGEST_DEFAULT_SIZE


class Slope(NamedTuple):
    """The prior on a slope, and how much it varies from dataset to dataset."""

    mean: float
    deviation: float
    between_datasets: float


# docs/method.md says what each input is.
SLOPES = {
    "level": Slope(1.5, 1.0, 3.0),
    "ranker's score": Slope(0.3, 0.1, 0.15),
    "images": Slope(0.3, 0.1, 0.1),
    "detail": Slope(0.35, 0.15, 0.25),
    "fine detail": Slope(0.1, 0.15, 0.3),
    "enlargement": Slope(0.15, 0.15, 0.2),
    "linear head": Slope(-0.1, 0.1, 0.1),
    "unsettled batch norm": Slope(-1.0, 0.3, 0.2),
    "training": Slope(0.4, 0.2, 0.4),
    "training on smaller images": Slope(-0.15, 0.15, 0.15),
    "training, by the ranker's score": Slope(0.05, 0.1, 0.1),
    "training, by the frozen skill": Slope(-0.1, 0.1, 0),
    "training, by the domain shift": Slope(1.0, 1.0, 0),
}
# The deviations of what a model adds, as it comes and through training: on every dataset, and on one alone.
MODEL_EFFECT = 0.15
MODEL_EFFECT_ON_A_DATASET = 0.2
# Of what nothing explains.
NOISE = 0.1
# Each doubling of the samples seen adds about as much as the one before, from this many on.
FIRST_SAMPLES = 100
# The share of skill that the earlier depths add on images that are far from those of the pretraining.
LARGE_SHIFT = 0.2
# A network with batch norm first gets worse, and recovers over about this many samples.
SETTLING_SAMPLES = 2500
# The epochs after which more of the same images add little.
SATURATING_EPOCHS = 30


class Setup(NamedTuple):
    """What decides a trial's result. A frozen one sees no samples."""

    model: str
    size: int
    training_size: int
    head_images: int
    images: int
    samples: int

    @property
    def training(self) -> float:
        """0 for a frozen model, and about 1 for the default recipe."""
        useful = self.samples / (1 + self.samples / (SATURATING_EPOCHS * self.images))
        return math.log2(1 + useful / FIRST_SAMPLES) / 5


class Result(NamedTuple):
    """A finished trial's metric on some images, and the majority baseline there, in percent."""

    setup: Setup
    value: float
    images: int
    baseline: float

    @classmethod
    def held_out(cls, model: str, trial: Trial, baseline: float) -> Self:
        setup = Setup(model, trial.size, trial.training_size, trial.head_images, trial.pictures, trial.samples)
        return cls(setup, trial.held_out or 0, trial.held_out_images, baseline)

    @property
    def skill(self) -> float:
        """As a logit. By the rule of succession, no result on a few images is perfect."""
        share = (self.value - self.baseline) / max(100 - self.baseline, 1e-9)
        return float(logit(np.array((share * self.images + 1) / (self.images + 2)), SKILL_MARGIN))

    @property
    def variance(self) -> float:
        return sampling_variance(self.skill, self.images)


class Traits(NamedTuple):
    """What is known of a dataset after its first frozen trial."""

    # The shorter side of a typical image.
    side: float
    skill: float
    # From 0 to 1: what the earlier depths add to the last layer, whose features were made for other images.
    domain_shift: float

    @classmethod
    def of(cls, side: float, first: Result, last_layer: float | None) -> Self:
        added = 0 if last_layer is None else (first.value - last_layer) / max(100 - first.baseline, 1e-9)
        return cls(side, first.skill, min(max(added / LARGE_SHIFT, 0), 1))


class Study(NamedTuple):
    """The trials of one dataset, evaluated alike. `scores` are the fused ranker's, by model."""

    traits: Traits
    scores: Mapping[str, float]
    results: Sequence[Result]
    weight: float = 1


@dataclass(frozen=True)
class Forecaster:
    slopes: Floats
    covariance: Floats
    # What each model of the history adds, as it comes and through training.
    models: dict[str, tuple[float, float]]

    @classmethod
    def fit(cls, studies: Iterable[Study]) -> Self:
        """By generalised least squares."""
        studies = list(studies)
        names = sorted({result.setup.model for study in studies for result in study.results})
        means, deviations, _ = np.array(list(SLOPES.values())).T
        precision = np.diag(np.r_[deviations, np.full(2 * len(names), MODEL_EFFECT)] ** -2)
        weighted = precision @ np.r_[means, np.zeros(2 * len(names))]
        for study in studies:
            setups = [result.setup for result in study.results]
            inputs = _inputs(setups, study)
            is_model = np.array([[setup.model == name for name in names] for setup in setups])
            design = np.hstack([inputs, is_model, is_model * _training(setups)[:, None]])
            spread = _dataset_covariance(setups, inputs) + np.diag([result.variance for result in study.results])
            scaled = study.weight * np.linalg.solve(spread, design).T
            precision += scaled @ design
            weighted += scaled @ np.array([result.skill for result in study.results])
        covariance = np.linalg.inv(precision)
        slopes, as_it_comes, through_training = np.split(covariance @ weighted, len(SLOPES) + np.r_[0, len(names)])
        effects = zip(as_it_comes.tolist(), through_training.tolist(), strict=True)
        return cls(slopes, covariance[: len(SLOPES), : len(SLOPES)], dict(zip(names, effects, strict=True)))

    def predict(self, study: Study, setups: Sequence[Setup]) -> tuple[Floats, Floats]:
        """The mean and the covariance of their logits of skill."""
        known = len(study.results)
        every = [*(result.setup for result in study.results), *setups]
        inputs = _inputs(every, study)
        effects = np.array([self.models.get(setup.model, (0, 0)) for setup in every])
        mean = inputs @ self.slopes + effects[:, 0] + effects[:, 1] * _training(every)
        covariance = inputs @ self.covariance @ inputs.T + _dataset_covariance(every, inputs)
        observed = covariance[:known, :known] + np.diag([result.variance for result in study.results])
        gain = np.linalg.solve(observed, covariance[:known, known:]).T
        surprises = np.array([result.skill for result in study.results]) - mean[:known]
        return mean[known:] + gain @ surprises, covariance[known:, known:] - gain @ covariance[:known, known:]


def sampling_variance(skill: float, images: int) -> float:
    """Of a logit of skill that is measured on that many images."""
    return (2 + 2 * math.cosh(skill)) / max(images, 1)


def percent(skill: float, baseline: float) -> float:
    """The metric that a logit of skill stands for."""
    return baseline + (100 - baseline) * float(inverse_logit(np.array(skill), SKILL_MARGIN))


def _training(setups: Sequence[Setup]) -> Floats:
    return np.array([setup.training for setup in setups])


def _inputs(setups: Sequence[Setup], study: Study) -> Floats:
    """(setups, slopes)"""
    traits = study.traits
    size, training_size, head_images, images, samples = np.array([setup[1:] for setup in setups], dtype=float).T
    score = np.array([study.scores[setup.model] for setup in setups])
    training = _training(setups)
    has_batch_norm = np.array([is_listed_with_batch_norm(setup.model) for setup in setups])
    usual_size = np.minimum(size, LARGEST_DEFAULT_SIZE)
    detailed_size = np.minimum(size, max(traits.side, QUICK_SIDE))
    usual_detail = np.minimum(detailed_size, usual_size)
    columns = {
        "level": np.ones(len(setups)),
        "ranker's score": score,
        "images": np.log2(np.sqrt(head_images * images) / 1000),
        "detail": np.log2(usual_detail / QUICK_SIDE),
        "fine detail": np.log2(detailed_size / usual_detail),
        "enlargement": np.log2(usual_size / usual_detail),
        "linear head": samples > 0,
        "unsettled batch norm": has_batch_norm * (samples > 0) * np.exp(-samples / SETTLING_SAMPLES),
        "training": training,
        "training on smaller images": training * np.log2(detailed_size / np.clip(training_size, 1, detailed_size)),
        "training, by the ranker's score": training * score,
        "training, by the frozen skill": training * (traits.skill - SLOPES["level"].mean),
        "training, by the domain shift": training * traits.domain_shift,
    }
    return np.column_stack([columns[name] for name in SLOPES])


def _dataset_covariance(setups: Sequence[Setup], inputs: Floats) -> Floats:
    """Of how one dataset's results differ from the usual."""
    spreads = np.array([slope.between_datasets for slope in SLOPES.values()])
    training = _training(setups)
    same_model = _equal([setup.model for setup in setups])
    by_model = MODEL_EFFECT_ON_A_DATASET**2 * same_model * (1 + np.outer(training, training))
    return (inputs * spreads**2) @ inputs.T + by_model + NOISE**2 * _equal(setups)


def _equal(items: Sequence[object]) -> Flags:
    numbers = {item: number for number, item in enumerate(items)}
    codes = np.array([numbers[item] for item in items])
    return codes[:, None] == codes
