"""Judge and compare predictions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from metarank_core.metrics.arrays import Floats, Indices, log_sum_exp
from metarank_core.metrics.objectives import SHARE_POWER, objective_value
from metarank_core.recipe import Objective


@dataclass(frozen=True)
class Evaluation:
    labels: Indices
    predictions: Indices
    # The probability of the predicted class, and minus the logarithm of the true one's.
    confidences: Floats
    losses: Floats

    @classmethod
    def of(cls, logits: NDArray[Any], labels: Indices) -> Evaluation:
        with np.errstate(invalid="ignore"):
            chances = logits - log_sum_exp(logits.astype(float))[:, None]
        return cls(labels, logits.argmax(axis=1), np.exp(chances.max(axis=1)), -chances[np.arange(len(labels)), labels])

    @classmethod
    def joined(cls, parts: list[Evaluation]) -> Evaluation:
        return cls(*(np.concatenate(columns) for columns in zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Evaluation:
        return Evaluation(*(column[rows] for column in vars(self).values()))

    @property
    def diverged(self) -> bool:
        return not np.isfinite(self.losses).all()

    def class_sizes(self, classes: int) -> Floats:
        return np.bincount(self.labels, minlength=classes).astype(float)

    def value(self, objective: Objective) -> float:
        """In percent."""
        return objective_value(objective, self.labels, self.predictions)

    def smooth_value(self, objective: Objective) -> float:
        """The mean probability of the true class, in percent. It varies far less between samples than `value`."""
        weights = np.bincount(self.labels)[self.labels] ** (SHARE_POWER[objective] - 1)
        return 100 * float(np.average(np.exp(-self.losses), weights=weights))

    def sort_key(self, objective: Objective) -> tuple[float, float]:
        """By the objective, and then by the probabilities, since a small validation split often ties."""
        return (-np.inf, -np.inf) if self.diverged else (self.value(objective), self.smooth_value(objective))
