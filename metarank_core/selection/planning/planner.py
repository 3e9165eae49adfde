"""The next trial, as a pure function of the forecasts, the costs, the finished trials and the time left."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metarank_core.selection.arrays import Floats
from metarank_core.selection.planning.forecast import Forecaster, Result, Setup, Study, percent, sampling_variance

# In points of the metric. A trial that is expected to add less is not run.
MIN_GAIN = 0.1
# The most of the time left that goes to a frozen trial which is run for what it tells about the others.
PROBING_SHARE = 0.15
# Where the result of such a trial may fall, in deviations, and how likely each is.
OUTCOMES, CHANCES = np.polynomial.hermite_e.hermegauss(7)


class Option(NamedTuple):
    """A trial that could be run. Its seconds leave out the test of the final model."""

    setup: Setup
    recipe: str
    seconds: float
    # What it may take before it eats into the time for that test.
    most_seconds: float = math.inf


# Those that there is time for, given the seconds left.
Options = Callable[[float], Sequence[Option]]


@dataclass(frozen=True)
class Planner:
    """`best` is the result of the model that is saved. Another replaces it by doing better on held-out images."""

    forecaster: Forecaster
    study: Study
    best: Result
    # The images on which a fine-tuned model can be compared with it.
    validation_images: int

    def next_option(self, options: Options, seconds: float) -> Option | None:
        """The one that should add the most, unless a quick one is worth its time for what it tells."""
        if not (fitting := options(seconds)):
            return None
        gains = self.gains(fitting)
        if self._points(gains.max()) < MIN_GAIN:
            return None
        hurried = options((1 - PROBING_SHARE) * seconds)
        price = max(gains.max() - self.gains(hurried).max(initial=0), 0) / (PROBING_SHARE * seconds)
        probes = [
            number
            for number, option in enumerate(fitting)
            if not option.setup.samples and option.seconds <= PROBING_SHARE * seconds
        ]
        informed = self._informed_gains(fitting, probes)
        worth = [gain - price * fitting[number].seconds for number, gain in zip(probes, informed, strict=True)]
        if worth and self._points(max(worth)) - self._points(gains.max()) > MIN_GAIN:
            return fitting[probes[int(np.argmax(worth))]]
        return fitting[int(gains.argmax())]

    def gains(self, options: Sequence[Option]) -> Floats:
        """What each should add, in logits of skill."""
        leads, covariance = self._leads(options)
        return _kept_gain(leads, covariance.diagonal(), self._noise(options))

    def _informed_gains(self, options: Sequence[Option], probes: Sequence[int]) -> list[float]:
        """For each probe, what the best option should add once the probe's result is known."""
        leads, covariance = self._leads(options)
        noise = self._noise(options)
        informed = []
        for probe in probes:
            shifts = covariance[probe] / np.sqrt(covariance[probe, probe] + noise[probe])
            gains = _kept_gain(leads + OUTCOMES[:, None] * shifts, covariance.diagonal() - shifts**2, noise)
            informed.append(float(np.average(gains.max(axis=1), weights=CHANCES)))
        return informed

    def _leads(self, options: Sequence[Option]) -> tuple[Floats, Floats]:
        """The mean and the covariance of their leads over the best model."""
        mean, covariance = self.forecaster.predict(self.study, [self.best.setup, *(each.setup for each in options)])
        return mean[1:] - mean[0], covariance[1:, 1:] - covariance[1:, :1] - covariance[:1, 1:] + covariance[0, 0]

    def _noise(self, options: Sequence[Option]) -> Floats:
        """The variance of each one's measured lead. Frozen models are compared on all the images that both have."""
        return np.array(
            [
                sampling_variance(
                    self.best.skill,
                    min(self.best.images, self.validation_images if each.setup.samples else each.setup.images),
                )
                for each in options
            ]
        )

    def _points(self, gain: float) -> float:
        return percent(self.best.skill + gain, self.best.baseline) - percent(self.best.skill, self.best.baseline)


def _kept_gain(leads: Floats, variances: Floats, noise: Floats) -> Floats:
    """The expected lead of a model that is kept only if it measures better. A weak one can win by luck, and lose."""
    from scipy.special import ndtr

    spread = np.sqrt(variances + noise)
    density = np.exp(-((leads / spread) ** 2) / 2) / np.sqrt(2 * np.pi)
    return leads * ndtr(leads / spread) + variances / spread * density
